"""A Hypothesis strategy for small JSON values. They include words that p2pkv's fields accept."""

from hypothesis import strategies as st

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(1 << 63), (1 << 64) - 1),
    st.integers(-2, 130),
    st.floats(),
    st.floats(-1, 3),
    st.text(max_size=4),
    st.sampled_from(["never", "json_object", "regex", "7"]),
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "regex", "7", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)
