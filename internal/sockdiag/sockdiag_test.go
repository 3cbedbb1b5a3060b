package sockdiag

import (
	"net"
	"testing"
)

func TestASocketThatHasStoppedSendingIsOpenUntilItIsClosed(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	client, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	local, remote := client.LocalAddr().(*net.TCPAddr).AddrPort(), client.RemoteAddr().(*net.TCPAddr).AddrPort()
	if err := client.CloseWrite(); err != nil || !IsOpen(local, remote) {
		t.Errorf("it is not open after a half-close: %v", err)
	}
	client.Close()
	if IsOpen(local, remote) || IsOpen(remote, remote) {
		t.Error("a closed socket, or a listener, counts as open")
	}
}
