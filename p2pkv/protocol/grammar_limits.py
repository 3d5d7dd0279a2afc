"""How much work llguidance may do for one grammar.

The proxy compiles each grammar once as a check. It must use the same limits as the workers, or a grammar
could pass that check and then fail in the middle of a stream.
"""

MAX_OPTIONAL_PROPERTIES = 2000  # in a row, in one object of a JSON schema

# Keyword arguments for llguidance's `LLParserLimits`. The other limits keep its defaults.
PARSER_LIMITS: dict[str, int] = {
    # The parser holds four items for each optional property that may come next. The default of 2,000
    # items therefore fails on 500 properties. This value is enough for MAX_OPTIONAL_PROPERTIES.
    "max_items_in_row": 8192,
}
