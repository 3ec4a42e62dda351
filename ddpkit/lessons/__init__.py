"""What the course's notebooks call: exercise checks, predictions and drills."""

from ddpkit.lessons.checking import check
from ddpkit.lessons.drills import Drill
from ddpkit.lessons.logs import beside
from ddpkit.lessons.predictions import verdict

__all__ = ["Drill", "beside", "check", "verdict"]
