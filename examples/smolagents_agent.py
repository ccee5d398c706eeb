"""smolagents' stock E2B executor, against `zeish serve`.

    pip install 'smolagents[e2b]'
    python examples/smolagents_agent.py      # with the three variables that the server prints

The model is a script, so that this needs no account. Put any of smolagents' models in its place.
"""

from typing import Any

from smolagents import ChatMessage, CodeAgent, MessageRole, Model

STEPS = [
    "import platform\nsquares = [n * n for n in range(10)]\nprint(len(squares), 'squares')",
    "final_answer(f'{sum(squares)}, from {platform.node()}')",
]


class ScriptedModel(Model):
    def __init__(self, steps: list[str]) -> None:
        super().__init__(model_id="scripted")
        self._steps = iter(steps)

    def generate(self, *messages: Any, **options: Any) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"<code>\n{next(self._steps)}\n</code>")


def main() -> None:
    with CodeAgent(tools=[], model=ScriptedModel(STEPS), executor_type="e2b", verbosity_level=0) as agent:
        print(agent.run("Add up the squares below 100."))


if __name__ == "__main__":
    main()
