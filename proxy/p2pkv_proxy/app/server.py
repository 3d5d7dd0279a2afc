"""Puts the proxy together and serves it."""

import gc
import logging
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from p2pkv.net.addresses import join_address, listen, raise_descriptor_limit
from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.app.generate import Generator
from p2pkv_proxy.app.routes import create_app
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def run_proxy(model: str, shape: str, tokenizer_folder: Path, config: ProxyConfig) -> None:
    tokenizer = Tokenizer(tokenizer_folder)
    control_host = config.control_host or config.host
    dispatcher = Dispatcher(
        control_host,
        config.control_port,
        {"model": shape, "tokenizer": tokenizer.fingerprint},
        config.heartbeat_timeout,
        config.max_requests,
    )
    generator = Generator(config.served_model_name or model, tokenizer, dispatcher)
    serve_http(create_app(generator, dispatcher, config.api_key), config.host, config.port)


def serve_http(app: FastAPI, host: str, port: int) -> None:
    listener = listen(host, port, "HTTP (--port)")
    raise_descriptor_limit()
    gc.freeze()  # a full collection over transformers would stall every stream
    gc.set_threshold(50_000)  # one report makes thousands of objects that die soon, and hardly a cycle
    settings = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        backlog=4096,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=120,  # longer than clients keep theirs, so that we never close one as it is reused
        timeout_graceful_shutdown=5,
    )
    log.info("listening on http://%s", join_address(host, port))
    uvicorn.Server(settings).run([listener])
