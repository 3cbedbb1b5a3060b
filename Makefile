# Targets that need root ask for it with sudo.
AS_ROOT := $(if $(filter 0,$(shell id -u)),env,sudo --preserve-env=CI,E2E_PROGRAM,E2E_DAEMON,SMOKESCREEN)
TOOLS ?= $(HOME)/.cache/openshell-tools
BENCH ?= .
LABS ?= 3
PREFIX ?= /usr/local
LINT := $(TOOLS)/golangci-lint-2.15.0/golangci-lint
BUF := $(TOOLS)/buf-1.75.0/buf
ACTIONLINT := $(TOOLS)/actionlint-1.7.12/actionlint
NFPM := $(TOOLS)/nfpm-2.48.0/nfpm
ARCHES ?= amd64 arm64
export E2E_PROGRAM := $(CURDIR)/openshell
export E2E_DAEMON := $(CURDIR)/.build/openshell-race

.PHONY: build install demo dist test test-agents test-kernels test-install test-package test-units test-docker bench bench-fleet lint generate check-generated clean

build:
	@scripts/setup.sh build
	CGO_ENABLED=0 go build -o openshell .

install: build
	$(AS_ROOT) install openshell $(PREFIX)/bin/openshell

demo: build
	@scripts/setup.sh demo
	$(AS_ROOT) scripts/demo.sh ./openshell

dist: $(NFPM)
	NFPM=$(NFPM) scripts/dist.sh $(ARCHES)

test: build
	@scripts/setup.sh test
	go build -race -o $(E2E_DAEMON) .
	go test -race -count=1 -timeout=20m -exec '$(AS_ROOT)' $$(go list ./... | grep -v '/e2e$$')
	go test -race -c -o .build/e2e.test ./e2e
	$(AS_ROOT) scripts/test-e2e.sh $(LABS)

test-agents: build
	@scripts/setup.sh test agents
	AS_ROOT='$(AS_ROOT)' scripts/test-agents.sh $(TOOLS)/agents

test-kernels: build
	@scripts/setup.sh test kernels
	scripts/test-kernels.sh 6.1 6.12

test-install:
	@scripts/setup.sh build test
	AS_ROOT='$(AS_ROOT)' scripts/test-install.sh

test-package:
	@scripts/setup.sh test packages
	$(MAKE) dist ARCHES=$$(go env GOARCH)
	go test -race -c -o .build/e2e.test ./e2e
	$(AS_ROOT) scripts/test-package.sh

test-units:
	@scripts/setup.sh test packages kernels
	$(MAKE) dist ARCHES=amd64
	scripts/test-units.sh

test-docker:
	@scripts/setup.sh test packages kernels docker
	$(MAKE) dist ARCHES=amd64
	scripts/test-docker.sh

bench: build
	@scripts/setup.sh test bench
	E2E_DAEMON= go test -p 1 -timeout 60m -run '^$$' -bench '$(BENCH)' -benchtime 1x -exec '$(AS_ROOT)' ./e2e

bench-fleet:
	$(MAKE) bench BENCH=Fleet

lint: $(LINT) $(BUF) $(ACTIONLINT)
	@scripts/setup.sh lint
	go vet ./...
	$(LINT) run ./...
	$(BUF) lint
	shellcheck --external-sources .ci/run scripts/*.sh packaging/*.sh action/*.sh
	$(ACTIONLINT) action/example.yml
	ruby -c Vagrantfile

generate: $(BUF)
	@scripts/setup.sh generate
	go generate ./...
	$(BUF) generate
	go mod tidy

check-generated:
	@before=$$(git ls-files -coz --exclude-standard | xargs -0 sha256sum) && $(MAKE) generate && \
	after=$$(git ls-files -coz --exclude-standard | xargs -0 sha256sum) && \
	test "$$before" = "$$after" || { git status --short; echo "generated code was stale; commit what make generate wrote"; exit 1; }

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

$(BUF):
	GOBIN=$(@D) go install github.com/bufbuild/buf/cmd/buf@v1.75.0

$(ACTIONLINT):
	GOBIN=$(@D) go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

$(NFPM):
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0

clean:
	rm -rf openshell .build dist
