name: Test
on: push
jobs:
  test:
    runs-on: ubuntu-latest
    defaults:
      run:
        shell: openshell run -- bash -eo pipefail {0}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./ # in your own repository: openshell/openshell@main
        with:
          mode: learn
      - run: make test
      - uses: ./action/upload # likewise: openshell/openshell/action/upload@main
        if: always()
