apiVersion: v2
name: p2pkv
description: Serve a language model with prefill and decode in separate pods
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
