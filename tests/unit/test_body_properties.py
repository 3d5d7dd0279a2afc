"""Request bodies with random values in random fields."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from p2pkv.protocol import control
from p2pkv.protocol.codec import encode
from p2pkv_proxy.api.bodies import ChatBody, CompletionBody, validate_body
from p2pkv_proxy.api.formats import read_constraint
from p2pkv_proxy.api.options import read_options
from p2pkv_proxy.core.errors import ApiError
from tests.support.json_values import values

REQUIRED_FIELDS = {
    CompletionBody: {"prompt": "hi"},
    ChatBody: {"messages": [{"role": "user", "content": "hi"}]},
}


@pytest.mark.parametrize("body_type", [CompletionBody, ChatBody])
@settings(max_examples=600)
@given(data=st.data())
def test_a_body_gets_a_400_or_becomes_a_request_that_workers_can_decode(body_type, data):
    fields = dict(REQUIRED_FIELDS[body_type])
    fields |= data.draw(st.sampled_from([{}, {"use_beam_search": True, "n": 2}]))
    fields |= data.draw(
        st.dictionaries(st.sampled_from([*body_type.model_fields, "tools", "x"]), values, max_size=2)
    )
    try:
        body = validate_body(body_type, {name: value for name, value in fields.items() if value is not None})
        request = read_options(body, special_texts={}).template
        read_constraint(body.response_format, body.structured_outputs)
    except ApiError as error:
        assert error.status == 400
        assert error.message
    else:
        submit = control.Submit(structs.replace(request, id="p/r.1"))
        assert control.decode_to_worker(encode(submit)) == submit
