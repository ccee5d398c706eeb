"""Grades 20 candidate programs, each in its own clone of one warmed sandbox.

Some candidates hang, and some wreck their machine. None can touch another's grade, and the answers that they
are checked against never enter a sandbox.

    python examples/eval_harness.py [--jobs 4] [--seconds 10]
"""

import argparse
import asyncio
import json
from collections import Counter

from zeish_kernel import AsyncSandbox, SandboxException, TimeoutException

CASES = [[3, 1, 2], [], [5, 5, -1], [10, 9, 100]]
WARM_UP = f"import heapq, json, os, signal, time\nCASES = {CASES}"

# The task: the body of `solve(xs)`, which returns the numbers in order.
CANDIDATES = {
    "built-in": "return sorted(xs)",
    "in-place": "xs.sort(); return xs",
    "heap": "return heapq.nsmallest(len(xs), xs)",
    "selection": "return [xs.pop(xs.index(min(xs))) for _ in range(len(xs))]",
    "quicksort": "return xs and solve([x for x in xs[1:] if x < xs[0]]) + xs[:1] + "
    "solve([x for x in xs[1:] if x >= xs[0]])",
    "twice-reversed": "return sorted(xs, reverse=True)[::-1]",
    "unchanged": "return xs",
    "drops-repeats": "return sorted(set(xs))",
    "as-text": "return sorted(xs, key=str)",
    "returns-none": "return xs.sort()",
    "index-error": "return [xs[0], *sorted(xs[1:])]",
    "syntax-error": "return sorted(xs",
    "endless-recursion": "return solve(xs)",
    "spins": "while True: pass",
    "sleeps": "time.sleep(1e6)",
    "ignores-interrupts": "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(1e6)",
    "exits": "os._exit(1)",
    "panics-linux": "open('/proc/sysrq-trigger', 'wb', 0).write(b'c')",
    "deletes-files": "os.system('rm -rf /home /etc'); return xs",
    "breaks-sorted": "import builtins; builtins.sorted = list; return sorted(xs)",
}


async def grade(base: AsyncSandbox, body: str, seconds: float) -> str:
    program = f"def solve(xs):\n    {body}\nprint(json.dumps([solve(case) for case in CASES]))"
    (clone,) = await base.fork()
    async with clone:
        try:
            run = await clone.run_code(program, timeout=seconds)
        except TimeoutException:
            return "timeout"
        except SandboxException:
            return "wrecked"
        if run.error:
            return "error" if await clone.is_running() else "wrecked"
        expected = json.dumps([sorted(case) for case in CASES])
        return "pass" if "".join(run.logs.stdout).strip() == expected else "wrong"


async def main(jobs: int, seconds: float) -> None:
    async with await AsyncSandbox.create(timeout=3600, allow_internet_access=False) as base:
        await base.run_code(WARM_UP)
        await base.run_code("%xmode Minimal")  # a long traceback is slow to colour, and nobody reads it
        places = asyncio.Semaphore(jobs)

        async def report(name: str) -> str:
            async with places:
                verdict = await grade(base, CANDIDATES[name], seconds)
            print(f"{name:20} {verdict}", flush=True)
            return verdict

        verdicts = Counter(await asyncio.gather(*map(report, CANDIDATES)))
        print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
        after = await base.run_code("sorted([2, 1]) == [1, 2] and os.path.isdir('/etc')")
        print(f"The warmed sandbox is intact: {after.text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=4, help="clones at once")
    parser.add_argument("--seconds", type=float, default=10, help="what a candidate may take")
    asyncio.run(main(**vars(parser.parse_args())))
