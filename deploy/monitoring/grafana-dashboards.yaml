apiVersion: 1
providers:
  - name: p2pkv
    type: file
    options:
      path: /etc/p2pkv
