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
        enforce:
          files: ["${base-path}/agent/internal/enforce/**", "!$test"]
          deny:
            - pkg: github.com/openshell/openshell/bpf
              desc: a revoke must not depend on the kernel's tables
            - pkg: github.com/openshell/openshell/agent/internal/advisor
              desc: advice has no say in a verdict
            - pkg: github.com/openshell/openshell/agent/internal/report
              desc: a denial goes one way, through the Reporter interface
        proxy:
          files: ["${base-path}/agent/internal/proxy/**"]
          deny:
            - pkg: github.com/openshell/openshell/bpf
              desc: the proxy sees the kernel through DirectPath and PendingConnect
            - pkg: github.com/openshell/openshell/agent/internal/enforce
              desc: the proxy sees enforcement through Authorizer
        # A run starts from the init function of internal/supervisor, which waits for every package that these import.
        early-init:
          list-mode: strict
          files:
            - "${base-path}/internal/{supervisor,confine,peer,cgroup,instance,osthread,text}/**"
            - "!$test"
          allow:
            - $gostd
            - golang.org/x/sys/unix
            - golang.org/x/net/bpf
            - github.com/landlock-lsm/go-landlock
            - github.com/moby/sys/mountinfo
            - github.com/prometheus/procfs
            - github.com/openshell/openshell/internal/cgroup
            - github.com/openshell/openshell/internal/confine
            - github.com/openshell/openshell/internal/instance
            - github.com/openshell/openshell/internal/osthread
            - github.com/openshell/openshell/internal/peer
            - github.com/openshell/openshell/internal/text
          deny:
            - pkg: net/http
              desc: it would slow the start of every run
            - pkg: crypto/tls
              desc: it would slow the start of every run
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
