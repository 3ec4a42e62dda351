"""The lessons that help texts point to, by the name of their notebook."""

FOLDER = "ddpkit-course"  # where `ddpkit lab` puts the course by default

PAIRING = "Lesson: 02-how-collectives-pair-up."
SLOW_EVALUATION = "Lesson: 03-slow-evaluation."
RANK0_VALIDATION = "Lesson: 04-validation-on-rank-0."
RANK0_SAVE = "Lesson: 05-a-save-on-rank-0."
SKIPPED_SYNCBN = "Lesson: 06-a-skipped-syncbatchnorm."
CAUGHT_ERROR = "Lesson: 07-a-caught-error."
UNEVEN_DATA = "Lesson: 08-uneven-data."
OUT_OF_STEP = "Lesson: 09-out-of-step."
BUFFER_BROADCAST = "Lesson: 10-the-buffer-broadcast."
SHAPES = "Lesson: 11-shapes-and-dtypes."
GROUPS = "Lesson: 12-groups-and-order."


def on_slow_rank(overdue_op: str) -> str:
    return SLOW_EVALUATION if overdue_op == "barrier" else RANK0_VALIDATION
