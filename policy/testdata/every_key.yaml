version: 1
filesystem_policy:
  include_workdir: true
  read_only:
    - /usr
    - /etc
  read_write:
    - /tmp
landlock:
  compatibility: hard_requirement
process:
  run_as_user: sandbox
  run_as_group: "1500"
network_policies:
  database:
    name: The orders database
    endpoints:
      - host: orders.internal
        ports: [5432, 6432, "6990-7010"]
        protocol: tcp
        tls: skip
        allowed_ips:
          - 10.20.0.0/24
          - fd00::5
        allow_uninspected_credentials: true
      - host: reports.internal
        port: 5432
        protocol: sql
        rules:
          - allow:
              command: SELECT
        deny_rules:
          - command: DROP
    binaries:
      - path: /usr/lib/postgresql/*/bin/psql
  graph:
    name: graph
    endpoints:
      - host: graph.example.com
        port: 443
        path: /graphql
        protocol: graphql
        enforcement: enforce
        rules:
          - allow:
              operation_type: query
              operation_name: Orders*
              fields:
                - orders
        deny_rules:
          - operation_type: mutation
            operation_name: Refund
            fields:
              - refund
        persisted_queries: allow_registered
        graphql_persisted_queries:
          9f2c:
            operation_type: query
            operation_name: Stock
            fields:
              - stock
        graphql_max_body_bytes: 32768
    binaries:
      - path: /usr/bin/node
  rest:
    name: rest
    endpoints:
      - host: '*.example.com'
        port: 443
        protocol: rest
        tls: terminate
        enforcement: enforce
        rules:
          - allow:
              method: GET
              path: /v2/**
              query:
                page: '*'
                sort:
                  any:
                    - name
                    - date
        deny_rules:
          - method: GET
            path: /v2/admin/**
            query:
              debug: "true"
        allow_encoded_slash: true
        request_body_credential_rewrite: true
        credential_binding:
          provider: shop
      - host: files.example.net
        port: 443
        protocol: rest
        enforcement: audit
        access: read-only
        credential_signing: sigv4:no_body
        signing_service: s3
        signing_region: eu-north-1
      - host: chat.example.net
        port: 443
        protocol: websocket
        access: full
        websocket_credential_rewrite: true
    binaries:
      - path: /usr/bin/curl
  tools:
    name: tools
    endpoints:
      - host: tools.example.org
        port: 443
        protocol: mcp
        rules:
          - allow:
              method: tools/call
              tool: search_*
          - allow:
              method: resources/read
              params:
                uri: docs/*
        deny_rules:
          - method: tools/call
            tool:
              any:
                - search_mail
          - method: resources/read
            params:
              uri: docs/private
        mcp:
          strict_tool_names: false
          allow_all_known_mcp_methods: true
          versions:
            - "2025-11-25"
          max_body_bytes: 4096
      - host: ledger.example.org
        port: 8545
        protocol: json-rpc
        rules:
          - allow:
              method: getBalance
        json_rpc:
          max_body_bytes: 2048
    binaries:
      - path: /opt/agent/**
network_middlewares:
  redact:
    name: Redact keys
    middleware: openshell/regex
    config:
      limit: 2.5
      none: null
      patterns:
        - b
        - a
      strict: true
    on_error: fail_open
    endpoints:
      include:
        - '**.example.org'
      exclude:
        - ledger.example.org
    order: -3
files:
  write:
    - ~/.cache/ccache
  read:
    - ~/.kube/config
  hide:
    - .env.production
  sockets:
    - /run/postgresql/.s.PGSQL.5432
nested: true
