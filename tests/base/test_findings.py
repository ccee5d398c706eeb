import pytest

from zeish_kernel.base.findings import as_sentence


@pytest.mark.parametrize(
    ("clause", "sentence"),
    [("check the network", "Check the network."), ("did you mean `vmm`?", "Did you mean `vmm`?"), ("", "")],
)
def test_a_cure_stands_alone_as_a_sentence(clause, sentence):
    assert as_sentence(clause) == sentence
