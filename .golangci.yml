version: "2"
linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, gocritic, misspell, nilerr, rowserrcheck, sqlclosecheck, unconvert, unparam, usestdlibvars]
  settings:
    errcheck:
      exclude-functions:
        - (io.Closer).Close
    depguard:
      rules:
        agent:
          files: ["${base-path}/agent/**", "!$test"]
          deny:
            - pkg: github.com/openshell/openshell/gateway
              desc: the two halves meet only over gRPC
        gateway:
          files: ["${base-path}/gateway/**"]
          deny:
            - pkg: github.com/openshell/openshell/agent
              desc: the two halves meet only over gRPC
        policy:
          files: ["${base-path}/policy/**"]
          deny:
            - pkg: github.com/openshell/openshell/internal
              desc: users import policy, so it depends on proto alone
  exclusions:
    presets: [std-error-handling]
    rules:
      # A transaction closes the statements that it has prepared.
      - {path: gateway/internal/store/tx.go, linters: [sqlclosecheck], text: Stmt}
formatters:
  enable: [gofmt]
