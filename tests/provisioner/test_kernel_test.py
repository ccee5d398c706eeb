"""Project Jupyter's own conformance suite."""

import jupyter_kernel_test
import pytest

from zeish_kernel.base.deadlines import patience

jupyter_kernel_test.TIMEOUT = patience(60)


@pytest.fixture(scope="module")
def in_an_empty_folder(template, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        patch.setenv("ZEISH_AUTOSNAPSHOT", "off")
        yield


@pytest.mark.usefixtures("in_an_empty_folder")
class TestConformance(jupyter_kernel_test.KernelTests):
    kernel_name = "zeish"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = [{"text": "zi", "matches": {"zip"}}]
    complete_code_samples = ["1", "print('hello')", "def f(x):\n  return x\n\n"]
    incomplete_code_samples = ["print('''hello", "def f(x):\n  x"]
    invalid_code_samples = ["import = 7q"]
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = [{"code": "6 * 7", "result": "42"}, {"code": "'a' + 'b'", "result": "'ab'"}]
    code_display_data = [
        {"code": "from IPython.display import HTML; display(HTML('<b>x</b>'))", "mime": "text/html"},
        {"code": "from IPython.display import Math; display(Math('x^2'))", "mime": "text/latex"},
    ]
    code_history_pattern = "6 *"
    # IPython numbers the running session 0 in a range, where the suite expects its real number.
    supported_history_operations = ("tail", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"
