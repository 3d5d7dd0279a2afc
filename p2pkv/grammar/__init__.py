"""Structured output through llguidance, which works out the tokens that a grammar allows next.

The step loop calls `Grammars`, in grammars.py. Other threads compile grammars (compiler.py) and build masks
(masks.py), and report back with events (events.py). Three facts about llguidance explain this design:

- A call cannot be interrupted, and an ambiguous grammar can make one call take minutes.
- All copies of a compiled grammar share one lexer, behind a lock. An error in that lexer fails them all.
- Compiling a grammar and building a mask release the GIL. Consuming a token releases it only in a batch of
  two or more parsers. Copying and freeing a parser hold it, for a time that grows with the parser's history.
"""
