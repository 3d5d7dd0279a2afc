"""Seeded properties of request bodies."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from p2pkv.protocol import control
from p2pkv.protocol.codec import encode
from p2pkv_proxy.api.bodies import ChatBody, CompletionBody, parse
from p2pkv_proxy.api.formats import constraint
from p2pkv_proxy.api.options import read_options
from p2pkv_proxy.core.errors import ApiError
from tests.support.json_values import values


@pytest.mark.parametrize("kind", [CompletionBody, ChatBody])
@settings(max_examples=600)
@given(data=st.data())
def test_a_body_gets_a_400_or_becomes_a_request_that_workers_can_decode(kind, data):
    fields = {"prompt": "hi"} if kind is CompletionBody else {"messages": [{"role": "user", "content": "hi"}]}
    fields |= data.draw(st.sampled_from([{}, {"use_beam_search": True, "n": 2}]))
    fields |= data.draw(
        st.dictionaries(st.sampled_from([*kind.model_fields, "tools", "x"]), values, max_size=2)
    )
    try:
        body = parse(kind, {name: value for name, value in fields.items() if value is not None})
        request = read_options(body, special_texts={}).template
        constraint(body.response_format, body.structured_outputs)
    except ApiError as error:
        assert error.status == 400 and error.message
    else:
        submit = control.Submit(structs.replace(request, id="p/r.1"))
        assert control.decode_to_worker(encode(submit)) == submit
