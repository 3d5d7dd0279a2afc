"""Grammars that keep llguidance busy."""

AMBIGUOUS = "start: s\ns: s s | C\nC: /./"  # allows any one line of text


def very_ambiguous(ways):
    """Each pair of neighbouring parts can be joined in this many ways, so masks grow slow much sooner."""
    names = [f"way{number}" for number in range(ways)]
    rules = ["start: s", f"s: C | {' | '.join(names)}", *(f"{name}: s s" for name in names), "C: /./"]
    return "\n".join(rules)


def wide(rules):
    """Allows what the regex `[a-z]+` does, by this many rules. All its masks take a few milliseconds."""
    names = [f"letter{number}" for number in range(rules)]
    lines = ["start: letter+", f"letter: {' | '.join(names)}", *(f"{name}: L | L L" for name in names)]
    return "\n".join([*lines, "L: /[a-z]/"])
