"""The connector's settings, and the vLLM settings that it refuses."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from p2pkv.net import keys
from p2pkv.net.addresses import Hosts
from p2pkv.protocol.peers import TransportChoice
from p2pkv.transfer import SetupError

Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(ge=1, le=86400)]


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """What `kv_connector_extra_config` may hold."""

    host: str | None = None
    advertise_host: str | None = None
    data_port: Port = 0
    claim_port: Port = 0
    transport: TransportChoice = "auto"
    verify_kv: bool = False
    transfer_timeout: Seconds = 10
    hold_timeout: Seconds = 120


class Settings(Struct, frozen=True):
    options: Options
    cluster_key: str
    port: int
    sends: bool
    loads: bool

    @property
    def hosts(self) -> Hosts:
        return Hosts.given(self.options.host, self.options.advertise_host)


def read_settings(transfer: Any) -> Settings:
    """From vLLM's `KVTransferConfig` and the environment."""
    extra = transfer.kv_connector_extra_config
    try:
        options = msgspec.convert(extra, Options)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad kv_connector_extra_config: {error}") from None
    for name in ("claim_port", "hold_timeout"):
        if name in extra and not transfer.is_kv_producer:
            raise SetupError(f"{name} is a setting of the prefill server, and kv_role is {transfer.kv_role}")
    if not 0 <= transfer.kv_port <= 65535:
        raise SetupError(f"kv_port must be from 0 to 65535, not {transfer.kv_port}")
    if (key := keys.cluster_key()) is None:
        raise SetupError(f"set {keys.VARIABLE} to one secret on every server; try `openssl rand -hex 32`")
    keys.derive(key)  # refuses a short one
    settings = Settings(options, key, transfer.kv_port, transfer.is_kv_producer, transfer.is_kv_consumer)
    settings.hosts.check("advertise_host")
    return settings


def check_supported(config: Any, device_type: str) -> None:
    """Refuse a `VllmConfig` under which one worker's blocks are not the whole state of a prompt."""
    parallel, model, transfer = config.parallel_config, config.model_config, config.kv_transfer_config
    unsupported = {
        "tensor parallelism": parallel.tensor_parallel_size > 1,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.prefill_context_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "models with recurrent state": model.is_hybrid or model.is_attention_free,
        "speculative decoding": config.speculative_config is not None,
        "prompt embeddings": model.enable_prompt_embeds,
        "sleep mode": model.enable_sleep_mode,
        "enable_permute_local_kv": transfer.enable_permute_local_kv,
        f"kv_buffer_device={transfer.kv_buffer_device}": transfer.kv_buffer_device != device_type,
        f"the device {device_type}": device_type not in ("cpu", "cuda"),
    }
    if causes := [cause for cause, found in unsupported.items() if found]:
        raise SetupError(f"p2pkv's connector does not support {' or '.join(causes)}")
