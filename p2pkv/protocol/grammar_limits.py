"""How much work llguidance may do for one grammar.

The proxy's trial and the workers must agree, or a grammar could pass its trial and then fail in a stream.
"""

MAX_OPTIONAL_PROPERTIES = 2000  # in a row, in one object of a JSON schema

# Keyword arguments for llguidance's `LLParserLimits`. The other limits keep its defaults.
PARSER_LIMITS: dict[str, int] = {
    # The parser holds four items for each optional property that may come next. So the default of 2,000
    # fails an object of 500, and this allows MAX_OPTIONAL_PROPERTIES.
    "max_items_in_row": 8192,
}
