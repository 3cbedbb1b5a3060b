package bpf

// addOlder has nothing to add: arm64 has only the calls that every processor has.
func (*fileCallTable) addOlder() {}
