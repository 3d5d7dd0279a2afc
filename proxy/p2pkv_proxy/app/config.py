"""The proxy's flags. The commands are built from these fields and their help texts."""

import json
import math
import re
from dataclasses import dataclass
from typing import Annotated

from p2pkv.net.keys import require_key
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.core.policy import Policy, Routing, Targets

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^\sA-Z/?#*]+")  # as a browser sends it, or the wildcard


@dataclass(frozen=True, kw_only=True)
class ProxyConfig:
    revision: Annotated[str | None, "Branch, tag or commit of a model on the hub."] = None
    download_dir: Annotated[str | None, "Folder for downloads from the hub. Default: the hub's cache."] = None
    hf_overrides: Annotated[str | None, "A JSON object whose keys replace those in config.json."] = None
    tokenizer: Annotated[str | None, "Hub name or folder of the tokenizer, if not the model's."] = None
    host: Annotated[str, "Address that the HTTP API listens on."] = "127.0.0.1"
    port: Annotated[int, "Port of the HTTP API."] = 10001
    control_host: Annotated[str | None, "Address that workers connect to. Default: --host."] = None
    control_port: Annotated[int, "Port that workers connect to."] = 30001
    served_model_name: Annotated[
        list[str] | None, "The model's name in the API; repeatable. Default: MODEL."
    ] = None
    chat_template: Annotated[
        str | None, "A Jinja chat template, as a file or as text. Default: the tokenizer's."
    ] = None
    tool_call_parser: Annotated[
        str | None, "Format of the model's tool calls. Default: detected from the chat template."
    ] = None
    reasoning_parser: Annotated[
        str | None, "Split reasoning from the answer, in this format. auto detects it from the chat template."
    ] = None
    enable_auto_tool_choice: Annotated[
        bool, "Tools work without this flag. Its --no- form refuses a tool_choice of auto."
    ] = True
    generation_config: Annotated[
        str,
        "Default sampling: vllm (the API's), auto (the model's generation_config.json) or a folder with one.",
    ] = "vllm"
    override_generation_config: Annotated[
        str | None, "A JSON object whose keys replace those of --generation-config."
    ] = None
    api_key: Annotated[
        list[str] | None,
        "Bearer token for clients; repeatable. /health, /ready, /metrics, /version and /openapi.json "
        "need none.",
    ] = None
    allowed_origins: Annotated[
        str | None, "A JSON list of the origins whose web pages may call the API (CORS). Default: none."
    ] = None
    ssl_certfile: Annotated[str | None, "PEM file with the certificate chain. The API then speaks HTTPS."] = (
        None
    )
    ssl_keyfile: Annotated[str | None, "PEM file with the private key. Default: --ssl-certfile."] = None
    ssl_ca_certs: Annotated[str | None, "PEM file with the authorities that sign clients' certificates."] = (
        None
    )
    ssl_cert_reqs: Annotated[int, "A client's certificate is 0: not asked for, 1: optional, 2: required."] = 0
    ssl_ciphers: Annotated[str | None, "OpenSSL's list of the ciphers to allow in TLS 1.2."] = None
    insecure: Annotated[bool, "Listen beyond loopback without P2PKV_CLUSTER_KEY."] = False
    heartbeat_timeout: Annotated[float, "Seconds of silence after which a worker counts as dead."] = (
        Policy.heartbeat_timeout_s
    )
    max_attempts: Annotated[int, "Times that a request may fail before its client is told."] = (
        Policy.max_attempts
    )
    failover_timeout: Annotated[float, "Seconds that a failed request may wait for other workers."] = (
        Policy.failover_timeout_s
    )
    routing: Annotated[Routing, "With 'load', weigh queued prompts, free blocks and cached prefixes."] = (
        Policy.routing
    )
    local_prefill_tokens: Annotated[int, "Decode workers compute prompts up to this long themselves."] = (
        Policy.local_prefill_tokens
    )
    target_ttft_ms: Annotated[
        float | None, "The time to the first token that requests should keep. It switches balancing on."
    ] = None
    target_tpot_ms: Annotated[
        float | None, "The mean time per output token that streams should keep. It switches balancing on."
    ] = None
    target_itl_ms: Annotated[
        float | None, "The longest gap between tokens that streams should have. It switches balancing on."
    ] = None
    role_fallback: Annotated[bool, "If a role or every link is lost, let the survivors do both phases."] = (
        Policy.role_fallback
    )
    keep_alive: Annotated[float, "Most seconds that a stream stays silent before it gets a comment."] = 10
    shutdown_delay: Annotated[
        float, "Seconds after SIGTERM in which /ready fails but requests are taken."
    ] = 2
    drain_timeout: Annotated[float, "Seconds that a daemon may take to drain after SIGTERM."] = 60
    max_requests: Annotated[int, "Most requests in flight. More get a 429."] = 4096
    max_connections: Annotated[
        int | None, "Most HTTP connections. Default: 8192 more than --max-requests, if descriptors allow."
    ] = None
    read_timeout: Annotated[
        float, "Seconds in which a request must arrive. A body may take longer at 16 KiB/s or more."
    ] = 30

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def policy(self) -> Policy:
        return Policy(
            routing=self.routing,
            local_prefill_tokens=self.local_prefill_tokens,
            heartbeat_timeout_s=self.heartbeat_timeout,
            max_attempts=self.max_attempts,
            failover_timeout_s=self.failover_timeout,
            role_fallback=self.role_fallback,
            targets=Targets.from_ms(self.target_ttft_ms, self.target_tpot_ms, self.target_itl_ms),
        )

    def model_names(self, model: str) -> list[str]:
        """The names that clients may ask for. The first one answers a request that names no model."""
        names = [name or model for name in self.served_model_name or [model]]
        return list(dict.fromkeys(names))

    def origins(self) -> list[str]:
        """The entries of --allowed-origins."""
        if self.allowed_origins is None:
            return []
        try:
            origins = json.loads(self.allowed_origins)
        except (ValueError, RecursionError):
            origins = None
        if not isinstance(origins, list):
            raise SetupError(
                """--allowed-origins must be a JSON list such as '["https://example.com"]' or '["*"]', """
                f"not {self.allowed_origins!r}"
            )
        for origin in origins:
            if not isinstance(origin, str) or not _ORIGIN.fullmatch(origin):
                raise SetupError(
                    f"{origin!r} in --allowed-origins would match no page. "
                    "Write * alone, or SCHEME://HOST[:PORT] in lower case and with no slash at the end"
                )
        return origins

    def check_exposure(self) -> None:
        """Refuse to listen beyond loopback without a key. An API key protects only the HTTP port."""
        require_key(self.control_host or self.host, self.insecure)
        require_key(self.host, self.insecure or bool(self.api_key))

    def __post_init__(self) -> None:
        # The comparisons are negated so that they refuse NaN too.
        if not self.heartbeat_timeout >= 1:
            raise SetupError(f"--heartbeat-timeout must be at least 1, not {self.heartbeat_timeout}")
        counts = "max_requests", "max_connections", "max_attempts"
        for name in *counts, "keep_alive", "read_timeout", "drain_timeout":
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise SetupError(f"--{name.replace('_', '-')} must be positive, not {value}")
        for name in "failover_timeout", "local_prefill_tokens", "shutdown_delay":
            value = getattr(self, name)
            if not value >= 0:
                raise SetupError(f"--{name.replace('_', '-')} must be 0 or more, not {value}")
        if "" in (self.api_key or []):
            raise SetupError("--api-key is empty; leave it out to serve without a key")
        if 0 in (self.port, self.control_port):
            raise SetupError("--port and --control-port cannot be 0: clients and workers must know them")
        self.origins()
        self._check_targets()
        self._check_tls_flags()

    def _check_targets(self) -> None:
        for flag, target in (
            ("--target-ttft-ms", self.target_ttft_ms),
            ("--target-tpot-ms", self.target_tpot_ms),
            ("--target-itl-ms", self.target_itl_ms),
        ):
            if target is None:
                continue
            if not 1 <= target < math.inf:
                raise SetupError(f"{flag} must be a finite number of milliseconds from 1, not {target}")
            if self.routing != "load":
                raise SetupError(
                    f"{flag} places requests by load, so it cannot go with --routing {self.routing}"
                )
            if not self.role_fallback:
                raise SetupError(
                    f"{flag} lets any worker do both phases, so it cannot go with --no-role-fallback"
                )

    def _check_tls_flags(self) -> None:
        """Refuse every combination in which the API would be less protected than a flag suggests."""
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise SetupError(f"--ssl-cert-reqs must be 0, 1 or 2, not {self.ssl_cert_reqs}")
        for name in "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers":
            value = getattr(self, name)
            flag = f"--{name.replace('_', '-')}"
            if value == "":
                raise SetupError(f"{flag} is empty")
            if value and not self.ssl_certfile:
                raise SetupError(f"{flag} needs --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against")
