"""The proxy's flags. The commands are built from these fields and their help texts."""

from dataclasses import dataclass
from typing import Annotated

from p2pkv.protocol.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class ProxyConfig:
    revision: Annotated[str | None, "Branch, tag or commit of a model on the hub."] = None
    tokenizer: Annotated[str | None, "Hub name or folder of the tokenizer, if not the model's."] = None
    host: Annotated[str, "Address that the HTTP API listens on."] = "127.0.0.1"
    port: Annotated[int, "Port of the HTTP API."] = 10001
    control_host: Annotated[str | None, "Address that workers connect to. Default: --host."] = None
    control_port: Annotated[int, "Port that workers connect to."] = 30001
    served_model_name: Annotated[str | None, "The model's name in the API. Default: MODEL."] = None
    api_key: Annotated[str | None, "Bearer token for every route but /health, /ready and /metrics."] = None
    heartbeat_timeout: Annotated[float, "Seconds of silence after which a worker counts as dead."] = 4
    max_requests: Annotated[int, "Most requests in flight. More get a 429."] = 4096

    def __post_init__(self) -> None:
        if not self.heartbeat_timeout >= 1:
            raise SetupError(f"--heartbeat-timeout must be at least 1, not {self.heartbeat_timeout}")
        if self.max_requests < 1:
            raise SetupError(f"--max-requests must be positive, not {self.max_requests}")
        if self.api_key == "":
            raise SetupError("--api-key is empty; leave it out to serve without a key")
        if 0 in (self.port, self.control_port):
            raise SetupError("--port and --control-port cannot be 0: clients and workers must know them")
