"""`static-dist serve`: an `Engine` behind a port. It needs the `serve` extra.

A request passes through `_routes` (HTTP), `_body` (JSON), `_intake` (limits and checking) and `_scheduler`
(batches). `_chat` translates OpenAI's form, and `_lookups` answers an operator.
`_versions` takes up changes of the index and the model. In a job of several processes, process 0 does all that, and
tells the others through `_peers` what to do; they run `_follower`. `_service` starts and stops the whole.
"""

from static_dist.launch.server._model_files import ModelFiles
from static_dist.launch.server._service import ServerSettings, compile_all, serve
