"""Whether on-policy training beats the teacher's text, for a pruned student and equal numbers of teacher tokens.

The task is that of `benchmarks.tasks` with longer replies: to confirm a request from SNIPS in one sentence. Every way
starts from the same student, which was pruned from the teacher and then trained briefly on the teacher's text.
"""

import json
import random
import statistics
from functools import cached_property
from pathlib import Path

import cachepipe
from benchmarks import harness, tasks
from benchmarks.methods import SMALL
from tests.commands import metrics
from tests.tiny import write_rows

LAYERS, FIRST_PROMPTS, TEACHER_TOKENS, STEPS, REPLY_TOKENS, SEEDS = 10, 256, 12_000, 48, 40, 2
PROMPTS_PER_TOKEN = 1 / 12  # more than any way needs
QUIET = {"eval.max_tokens": 0, "log.example_tokens": 0}


class Work:
    """The steps of the benchmark. Each resumes in `options.out`."""

    def __init__(self, options):
        self.out, self._snips = options.out, options.snips
        self.out.mkdir(parents=True, exist_ok=True)
        examples = [{"prompt": prompt, "completion": reply} for prompt, reply in tasks.CONFIRMATIONS.items()]
        self._teacher = {"teacher.model": SMALL, "teacher.dtype": options.dtype}
        self._teacher |= {"teacher.examples": write_rows(self.out / "examples.jsonl", examples)}
        self._teacher |= {"teacher.system_prompt": tasks.CONFIRMING}
        self._student = {"student.dtype": options.dtype}
        self._rows = [{"prompt": row["prompt"]} for row in tasks.read(options.snips / "train.jsonl")]
        random.Random(0).shuffle(self._rows)

    def sample(self, name, rows, student=None, **flags):
        data, out = write_rows(self.out / f"{name}-prompts.jsonl", rows), self.out / f"{name}.jsonl"
        settings = self._student | {"student.model": student} if student else self._teacher
        flags |= {"max_new_tokens": REPLY_TOKENS, "batch_size": 64}
        return Path(cachepipe.sample(data=data, out=out, settings=settings, **flags).out)

    def cache(self, name, replies, **flags):
        return cachepipe.build_cache(
            data=replies, eval_fraction=0, out=self.out / name, settings=self._teacher, **flags
        )

    def train(self, name, cache, student, **flags):
        flags |= {"batch_tokens": cache.tokens // STEPS, "settings": self._student | QUIET}
        return cachepipe.train(manifest=cache, student=student, out=self.out / name, **flags)

    @cached_property
    def start(self):
        cache = self.cache("first-cache", self.sample("first", self._rows[:FIRST_PROMPTS]))
        pruned = cachepipe.prune(
            manifest=cache, student=SMALL, layers=LAYERS, tokens=2048, out=self.out / "pruned", settings=self._student
        )
        return self.train("start", cache, pruned.model, epochs=2, lr=3e-4).model

    def prompts(self, seed):
        return random.Random(seed).sample(self._rows[FIRST_PROMPTS:], round(TEACHER_TOKENS * PROMPTS_PER_TOKEN))

    def replies(self, writer, seed):
        """Return the file of the first replies that have `TEACHER_TOKENS` tokens, and their number."""
        student = self.start if writer == "student" else None
        lines, kept, tokens = self.sample(f"{writer}-{seed}", self.prompts(seed), student, seed=seed), [], 0
        for line in map(json.loads, lines.read_text().splitlines()):
            if tokens < TEACHER_TOKENS:
                kept, tokens = [*kept, line], tokens + sum(line["loss_mask"])
        return write_rows(self.out / f"{writer}-{seed}-kept.jsonl", kept), len(kept)

    def offline(self, writer, seed, *, exact=False):
        name = f"{writer}-{'exact' if exact else 'default'}-{seed}"
        cache = self.cache(f"{name}-cache", self.replies(writer, seed)[0], exact=exact)
        return self.train(
            name, cache, self.start, seed=seed, loss="reverse_kl" if writer == "student" else "forward_kl"
        )

    def rounds(self, seed):
        flags = {"rounds": STEPS, "prompts": round(self.replies("student", seed)[1] / STEPS), "eval_fraction": 0}
        flags |= {"data": write_rows(self.out / f"rounds-{seed}.jsonl", self.prompts(seed)), "seed": seed}
        flags |= {"settings": self._teacher | self._student | QUIET | {"sample.seed": seed, "sample.batch_size": 64}}
        return cachepipe.rounds(
            student=self.start, loss="reverse_kl", max_new_tokens=REPLY_TOKENS, out=self.out / f"rounds-{seed}", **flags
        )

    def judge(self, name, student):
        """Measure the dense reverse KL on replies that the student samples, and judge its greedy replies."""
        if not (record := self.out / f"{name}.json").exists():
            test = [{"prompt": row["prompt"]} for row in tasks.read(self._snips / "test.jsonl")]
            cache = self.cache(f"{name}-test-cache", self.sample(f"{name}-test", test, student), exact=True)
            own = cachepipe.evaluate(manifest=cache, split="all", student=student, settings=self._student)
            greedy = self.sample("teacher-test", random.Random(0).sample(test, 256), temperature=0)
            flags = {"scorer": f"{tasks.__file__}:overlap", "settings": self._student | {"sample.batch_size": 64}}
            answers = cachepipe.evaluate(
                generate=True, student=student, data=greedy, max_new_tokens=REPLY_TOKENS, **flags
            ).answers
            figures = {"reverse_kl": (own.reverse_kl, own.standard_errors["reverse_kl"])}
            figures |= {
                key: (answers.value(key), answers.standard_errors[key]) for key in ("score", "agreement", "unfinished")
            }
            record.write_text(json.dumps(figures))
        return json.loads(record.read_text())


def show(name, judged):
    for figure in judged[0]:
        values, errors = zip(*(each[figure] for each in judged), strict=True)
        note = f"mean {statistics.fmean(values):.3f}, standard error over prompts {errors[0] or 0:.3f}"
        harness.report(f"{name}: {figure}", list(values), note=note)
    return statistics.fmean(each["reverse_kl"][0] for each in judged)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("snips", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the work, from which a rerun resumes")
    parser.add_argument("--dtype", choices=["auto", "fp32", "bf16"], default="auto")
    work = Work(parser.parse_args())
    ways = {
        "offline, default cache": lambda seed: work.offline("student", seed),
        "offline, exact cache": lambda seed: work.offline("student", seed, exact=True),
        "the teacher's text": lambda seed: work.offline("teacher", seed),
        "rounds": work.rounds,
    }
    before, gains = show("the start", [work.judge("start", work.start)]), {}
    for name, way in ways.items():
        runs = [Path(way(seed).run) for seed in range(SEEDS)]
        harness.report(f"{name}: teacher tokens", [sum(line["loss_tokens"] for line in metrics(run)) for run in runs])
        gains[name] = before - show(name, [work.judge(run.name, run / "final") for run in runs])
    share = gains["offline, default cache"] / gains["offline, exact cache"]
    harness.report("the default cache's share of the exact one's gain", share, at_least=0.9)


if __name__ == "__main__":
    main()
