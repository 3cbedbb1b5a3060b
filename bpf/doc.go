// Package bpf loads the kernel hooks, and is the agent's typed view of their maps.
// It is not part of the module's Go API.
package bpf

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target amd64,arm64 -type address -type socket_event -type connect_event -type bytes_event -type query_event -type description -type file_id -type place -type socket_change -type bytes_flag -type size -type service -type path_state -type stage -type phase -type call_kind -type file_use hooks c/hooks.c -- -mcpu=v3 -Wall -Werror -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu
