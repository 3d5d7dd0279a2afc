"""Rewritten JSON schemas: jsonschema and pydantic must accept the random texts that their grammars allow."""

import json
import random
import uuid

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest

from p2pkv.protocol.grammar_limits import MAX_OPTIONAL_PROPERTIES, PARSER_LIMITS
from p2pkv_proxy.text.grammar_trial import translate
from tests.support import checkpoints, schemas

STRING = {"type": "string"}


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = checkpoints.tokenizer()
    return llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)


def compile_schema(vocabulary, schema):
    limits = llguidance.LLParserLimits(verbose_errors=False, **PARSER_LIMITS)
    return llguidance.LLMatcher(vocabulary, translate("json", json.dumps(schema)), log_level=0, limits=limits)


def accepts(vocabulary, schema, value):
    matcher = compile_schema(vocabulary, schema)
    assert not matcher.is_error(), matcher.get_error()
    for token in vocabulary.tokenize_str(json.dumps(value)):
        if not matcher.compute_logit_bias()[token]:
            assert not matcher.is_error(), matcher.get_error()
            return False
        matcher.consume_token(token)
    return matcher.is_accepting()


def random_texts(vocabulary, schema, count=25):
    """Sample tokens at random from the grammar's masks. Punctuation is favoured, so that the texts end."""
    weights = np.ones(vocabulary.vocab_size)
    for character, weight in {'"': 40, "}": 30, "]": 30, ",": 20, " ": 0.05, "\n": 0.05}.items():
        weights[vocabulary.tokenize_str(character)] = weight
    generator = random.Random(0)
    start = compile_schema(vocabulary, schema)
    assert not start.is_error(), start.get_error()
    for _ in range(count):
        matcher = start.deep_copy()
        tokens = []
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            tokens += generator.choices(allowed.tolist(), weights[allowed])
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        yield vocabulary.decode_str(tokens)


def model_with(annotation):
    return pydantic.create_model("Answer", value=(annotation, ...))


@pytest.mark.parametrize("name", schemas.TYPES)
def test_output_satisfies_the_schema_that_pydantic_wrote(vocabulary, name):
    model = model_with(schemas.TYPES[name])
    schema = model.model_json_schema()
    validator = jsonschema.Draft202012Validator(schema)
    for text in random_texts(vocabulary, schema):
        validator.validate(json.loads(text))
        if name not in schemas.STRICTER_THAN_THEIR_SCHEMAS:
            model.model_validate_json(text)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tags with defaults", {"kind": "cat", "lives": 3}),
        ("tags with defaults", {"kind": "puppy"}),
        ("tags in two levels", {"kind": "fish", "shade": "red"}),
        ("recursive tags with defaults", {"op": "not", "of": {"op": "not", "of": {"op": "leaf"}}}),
        ("described keys", {"any name": 1, "": 2}),
        ("enum keys", {"red": 1, 'a.b "c"': 2}),
        ("enum keys", {'a.b "c"': 2}),
        ("uuid keys", {str(uuid.UUID(int=7)): 1, str(uuid.UUID(int=1 << 127)): 2}),
        ("date keys", {"2024-02-29": 1, "2025-12-31": 2, "2025-04-30": 3}),
        ("short keys", {"a": 1, "a\nc": 2}),
        ("paths", ["/tmp/a b", "c"]),
        ("addresses", ["10.0.0.1", "::1", "fe80::1"]),
        ("base64", ["aGk=", "-_8="]),
        ("keywords as names", {"format": "path", "propertyNames": {"a": "b"}, "oneOf": "$ref"}),
    ],
)
def test_a_rewritten_schema_still_allows_ordinary_values(vocabulary, name, value):
    assert accepts(vocabulary, model_with(schemas.TYPES[name]).model_json_schema(), {"value": value})


@pytest.mark.parametrize("names", [True, {}, STRING, STRING | {"title": "Name"}])
def test_property_names_that_are_plain_strings_allow_any_key(vocabulary, names):
    schema = {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}
    assert accepts(vocabulary, schema, {"any": 1})
    assert not accepts(vocabulary, schema, {"any": "1"})


def test_a_decimal_from_an_older_pydantic_is_written_as_a_number(vocabulary):
    schema = {"anyOf": [{"type": "number"}, STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
    assert accepts(vocabulary, schema, 1.5)
    assert not accepts(vocabulary, schema, "-.")


@pytest.mark.parametrize("name", schemas.UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_by_name(vocabulary, name):
    annotation, word = schemas.UNENFORCEABLE[name]
    assert word in compile_schema(vocabulary, model_with(annotation).model_json_schema()).get_error()


def tagged(*values, **changes):
    return {"type": "object", "properties": {"kind": {"enum": list(values)}}} | changes


@pytest.mark.parametrize(
    "branches",
    [
        [tagged("a", "b"), tagged("b", "c")],
        [tagged(1), tagged(1.0)],
        [tagged("a"), {"type": "object", "properties": {"kind": STRING}}],
        [tagged("a", type=["object", "null"]), tagged("b", type=["object", "null"])],
        # Each first branch would be told from the second only after it was narrowed.
        [{"anyOf": [{"type": "number"}, STRING | {"pattern": r"^(?!^[-+.]*$)\d*$"}]}, STRING],
        [{"oneOf": [tagged("a"), tagged("b", required=["kind"])]}, {"const": {}}],
    ],
)
def test_a_one_of_whose_branches_overlap_is_refused(vocabulary, branches):
    schema = {"oneOf": branches, "discriminator": {"propertyName": "kind"}}
    assert "oneOf" in compile_schema(vocabulary, schema).get_error()


def optional_fields(count, prefix="field"):
    fields = {f"{prefix}_{index}": (int | None, None) for index in range(count)}
    return pydantic.create_model(prefix, **fields)


@pytest.mark.parametrize("count", [600, MAX_OPTIONAL_PROPERTIES])
def test_an_object_may_have_many_optional_properties(vocabulary, count):
    schema = model_with(optional_fields(count)).model_json_schema()
    assert accepts(vocabulary, schema, {"value": {"field_0": 1, "field_1": None, f"field_{count - 1}": 2}})


def test_more_optional_properties_than_the_parser_holds_are_refused_before_they_are_reached(vocabulary):
    for annotation in optional_fields(2100), optional_fields(1100, "a") | optional_fields(1000, "b"):
        with pytest.raises(ValueError, match="2100 optional properties in a row, and the limit is 2000"):
            compile_schema(vocabulary, model_with(annotation).model_json_schema())
