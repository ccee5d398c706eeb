import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeish_kernel.api import records as r
from zeish_kernel.api.operations import adapter
from zeish_kernel.server import bodies

JSON = st.recursive(
    st.none() | st.floats() | st.text(),
    lambda one: st.lists(one) | st.dictionaries(st.text(), one),
    max_leaves=8,
)
RESULTS = st.builds(r.Result, text=st.text(), json=JSON, data=st.dictionaries(st.text(), JSON, max_size=2))
EXECUTIONS = st.builds(
    r.Execution,
    st.lists(RESULTS, max_size=2),
    st.builds(r.Logs, st.lists(st.text())),
    st.builds(r.ExecutionError),
)


@given(st.builds(r.CodeEvent, st.builds(r.OutputMessage), RESULTS, EXECUTIONS))
def test_an_answer_in_parts_is_the_answer(event):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_LONGEST_PART", 3)
        sent = b"".join(bodies.parts(event))
    assert json.loads(sent) == json.loads(adapter(r.CodeEvent).dump_json(event))
