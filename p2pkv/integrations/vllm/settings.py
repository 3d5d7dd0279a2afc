"""The connector's settings, and the check for vLLM settings that it does not support."""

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
    kv_port: int
    is_kv_producer: bool
    is_kv_consumer: bool

    @property
    def hosts(self) -> Hosts:
        return Hosts.given(self.options.host, self.options.advertise_host)


def read_settings(config: Any) -> Settings:
    """Read and check vLLM's `KVTransferConfig`, and the cluster key in the environment."""
    extra_config = config.kv_connector_extra_config
    try:
        options = msgspec.convert(extra_config, Options)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad kv_connector_extra_config: {error}") from None
    for name in ("claim_port", "hold_timeout"):
        if name in extra_config and not config.is_kv_producer:
            raise SetupError(f"{name} is a setting of the prefill server, and kv_role is {config.kv_role}")
    if not 0 <= config.kv_port <= 65535:
        raise SetupError(f"kv_port must be from 0 to 65535, not {config.kv_port}")
    cluster_key = keys.cluster_key()
    if cluster_key is None:
        raise SetupError(f"set {keys.VARIABLE} to one secret on every server; try `openssl rand -hex 32`")
    keys.derive(cluster_key)  # this raises if the key is too short
    settings = Settings(options, cluster_key, config.kv_port, config.is_kv_producer, config.is_kv_consumer)
    settings.hosts.check("advertise_host")
    return settings


def check_supported(config: Any, device_type: str) -> None:
    """Refuse a `VllmConfig` under which one worker's blocks are not the whole state of a prompt."""
    parallel = config.parallel_config
    model = config.model_config
    transfer = config.kv_transfer_config
    unsupported_features = {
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
    features_in_use = [feature for feature, is_used in unsupported_features.items() if is_used]
    if features_in_use:
        raise SetupError(f"p2pkv's connector does not support {' or '.join(features_in_use)}")
