"""What the course's notebooks call: exercise checks, predictions, drills and background jobs."""

from ddpkit.lessons.checking import check
from ddpkit.lessons.drills import Drill
from ddpkit.lessons.job import Job
from ddpkit.lessons.logs import beside
from ddpkit.lessons.predictions import verdict

__all__ = ["Drill", "Job", "beside", "check", "verdict"]
