"""From an index and interactions to a checkpoint.

`_sequences` turns the interactions into rows of codes, `_network` is the model and its loss, `_schedule` fits both to
the time, `_trainer` runs the steps, and `_folder` holds what they leave.
"""

from static_dist._training._folder import Earlier, check_output
from static_dist._training._sequences import Sequences
from static_dist._training._trainer import Job, train
