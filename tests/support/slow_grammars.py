"""Grammars that keep llguidance busy."""

AMBIGUOUS = "start: s\ns: s s | C\nC: /./"  # allows any one line of text


def very_ambiguous(ways):
    """As `AMBIGUOUS`, but neighbouring parts can be joined in this many ways, so masks get slow sooner."""
    names = [f"way{number}" for number in range(ways)]
    rules = ["start: s", f"s: C | {' | '.join(names)}", *(f"{name}: s s" for name in names), "C: /./"]
    return "\n".join(rules)


def wide(num_rules):
    """Allows what the regex `[a-z]+` does, through so many rules that each mask takes milliseconds."""
    names = [f"letter{number}" for number in range(num_rules)]
    lines = ["start: letter+", f"letter: {' | '.join(names)}", *(f"{name}: L | L L" for name in names)]
    return "\n".join([*lines, "L: /[a-z]/"])
