"""The lessons that help texts point to, by the name of their notebook."""

FOLDER = "ddpkit-course"  # where `ddpkit lab` puts the course by default

PAIRING = "Lesson: 02-how-collectives-pair-up."
SLOW_EVALUATION = "Lesson: 03-a-timeout-after-an-epoch."
RANK0_VALIDATION = "Lesson: 04-a-timeout-in-mid-training."
RANK0_SAVE = "Lesson: 05-only-one-rank-times-out."
SKIPPED_SYNCBN = "Lesson: 06-a-hang-in-backward."
CAUGHT_ERROR = "Lesson: 07-the-same-traceback-again."
UNEVEN_DATA = "Lesson: 08-a-hang-at-the-last-batch."
OUT_OF_STEP = "Lesson: 09-a-hang-far-from-its-cause."
BUFFER_BROADCAST = "Lesson: 10-a-hang-after-a-new-layer."
SHAPES = "Lesson: 11-wrong-numbers-and-a-stuck-gather."
GROUPS = "Lesson: 12-a-hang-before-the-first-step."


def on_slow_rank(overdue_op: str) -> str:
    return SLOW_EVALUATION if overdue_op == "barrier" else RANK0_VALIDATION
