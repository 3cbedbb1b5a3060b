// Package rawtcp sends single packets, most of them TCP segments, in the name of another socket. The agent uses
// it to send on, or to answer, packets that the hooks have dropped and copied to it.
package rawtcp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Places in a TCP header, and its flags (RFC 9293, section 3.1).
const (
	sequenceAt, acknowledgedAt, offsetAt, flagsAt, checksumAt = 4, 8, 12, 13, 16

	headerBytes = 20

	flagRST, flagPSH, flagACK = 0x04, 0x08, 0x10
)

// Segment is a packet that was dropped on its way out.
type Segment struct {
	From, To netip.AddrPort
	// Header is its TCP header, of 20 bytes or more.
	Header []byte
}

// Sequence returns the segment's sequence number.
func (s Segment) Sequence() uint32 { return binary.BigEndian.Uint32(s.Header[sequenceAt:]) }

// Packet is an IP packet that is ready to be sent.
type Packet struct {
	To    netip.Addr
	Bytes []byte
}

// Again returns the segment itself, without any payload that it had.
func (s Segment) Again() Packet { return tcpPacket(s.From, s.To, s.Header, nil) }

// Carrying returns a segment of the same connection with another payload.
func (s Segment) Carrying(sequence uint32, payload []byte) Packet {
	header := slices.Clone(s.Header)
	binary.BigEndian.PutUint32(header[sequenceAt:], sequence)
	header[flagsAt] = flagACK | flagPSH
	return tcpPacket(s.From, s.To, header, payload)
}

// Refusal returns the answer to a SYN that fails its connect with ECONNREFUSED.
func (s Segment) Refusal() Packet { return s.answer(flagRST|flagACK, 0, s.Sequence()+1) }

// StaleAck returns an acknowledgement that tells the segment's sender nothing new. It makes
// that socket try at once to send what it has, where it would wait 200 ms or more for its timer.
func (s Segment) StaleAck(sendUnacknowledged uint32) Packet {
	return s.answer(flagACK, binary.BigEndian.Uint32(s.Header[acknowledgedAt:]), sendUnacknowledged-1)
}

func (s Segment) answer(flags byte, sequence, acknowledged uint32) Packet {
	header := make([]byte, headerBytes)
	binary.BigEndian.PutUint32(header[sequenceAt:], sequence)
	binary.BigEndian.PutUint32(header[acknowledgedAt:], acknowledged)
	header[offsetAt], header[flagsAt] = headerBytes/4<<4, flags
	return tcpPacket(s.To, s.From, header, nil)
}

// Unreachable returns the ICMP answer to a SYN that fails its connect with cause,
// which is ENETUNREACH or EHOSTUNREACH.
func (s Segment) Unreachable(cause unix.Errno) Packet {
	from, to := s.To.Addr(), s.From.Addr()
	const unreachable4, hostCode4, unreachable6, hostCode6 = 3, 1, 1, 3
	kind, code := byte(unreachable4), byte(hostCode4)
	if to.Is6() {
		kind, code = unreachable6, hostCode6
	}
	if cause == unix.ENETUNREACH {
		code = 0
	}
	message := append([]byte{kind, code, 0, 0, 0, 0, 0, 0}, s.Again().Bytes...)
	if to.Is4() {
		binary.BigEndian.PutUint16(message[2:], checksum(message))
		return ipPacket(from, to, unix.IPPROTO_ICMP, message)
	}
	binary.BigEndian.PutUint16(message[2:], transportChecksum(from, to, unix.IPPROTO_ICMPV6, message))
	return ipPacket(from, to, unix.IPPROTO_ICMPV6, message)
}

// Datagram returns a UDP packet, as for the answer to a query that was copied.
func Datagram(from, to netip.AddrPort, payload []byte) Packet {
	const udpHeaderBytes, udpChecksumAt = 8, 6
	datagram := append(make([]byte, udpHeaderBytes), payload...)
	binary.BigEndian.PutUint16(datagram[0:], from.Port())
	binary.BigEndian.PutUint16(datagram[2:], to.Port())
	binary.BigEndian.PutUint16(datagram[4:], uint16(len(datagram)))
	sum := cmp.Or(transportChecksum(from.Addr(), to.Addr(), unix.IPPROTO_UDP, datagram), 0xffff) // zero would mean none
	binary.BigEndian.PutUint16(datagram[udpChecksumAt:], sum)
	return ipPacket(from.Addr(), to.Addr(), unix.IPPROTO_UDP, datagram)
}

func tcpPacket(from, to netip.AddrPort, header, payload []byte) Packet {
	segment := slices.Concat(header, payload)
	binary.BigEndian.PutUint16(segment[0:], from.Port())
	binary.BigEndian.PutUint16(segment[2:], to.Port())
	binary.BigEndian.PutUint16(segment[checksumAt:], 0)
	binary.BigEndian.PutUint16(segment[checksumAt:], transportChecksum(from.Addr(), to.Addr(), unix.IPPROTO_TCP, segment))
	return ipPacket(from.Addr(), to.Addr(), unix.IPPROTO_TCP, segment)
}

// ipPacket leaves an IPv4 header's id and checksum to the kernel.
func ipPacket(from, to netip.Addr, protocol byte, payload []byte) Packet {
	const hops = 64
	header := []byte{0x45, 0, 0, 0, 0, 0, 0, 0, hops, protocol, 0, 0}
	binary.BigEndian.PutUint16(header[2:], uint16(20+len(payload)))
	if to.Is6() {
		header = []byte{0x60, 0, 0, 0, 0, 0, protocol, hops}
		binary.BigEndian.PutUint16(header[4:], uint16(len(payload)))
	}
	return Packet{to, slices.Concat(header, from.AsSlice(), to.AsSlice(), payload)}
}

// transportChecksum covers the pseudo-header too, whose sum has one form for IPv4 and IPv6.
func transportChecksum(from, to netip.Addr, protocol byte, message []byte) uint16 {
	rest := binary.BigEndian.AppendUint16([]byte{0, protocol}, uint16(len(message)))
	return checksum(slices.Concat(from.AsSlice(), to.AsSlice(), rest, message))
}

// checksum is that of RFC 1071.
func checksum(data []byte) uint16 {
	var sum uint32
	for i, b := range data {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}

// Sender sends packets in the network namespace in which it was opened. It is safe for concurrent use.
type Sender struct {
	v4, v6 *os.File // v6 is nil on a kernel without IPv6
}

// Open needs CAP_NET_RAW. Its sockets receive nothing.
func Open() (*Sender, error) {
	v4, err := openSocket(unix.AF_INET)
	if err != nil {
		return nil, err
	}
	v6, err := openSocket(unix.AF_INET6)
	if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		v4.Close()
		return nil, err
	}
	return &Sender{v4, v6}, nil
}

func openSocket(family int) (*os.File, error) {
	fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return nil, fmt.Errorf("open a raw socket: %w", err)
	}
	return os.NewFile(uintptr(fd), "raw socket"), nil
}

// Send neither waits nor reports failure. As with any lost packet, TCP tries again.
func (s *Sender) Send(p Packet) {
	socket, address := s.v6, unix.Sockaddr(&unix.SockaddrInet6{Addr: p.To.As16()})
	if p.To.Is4() {
		socket, address = s.v4, &unix.SockaddrInet4{Addr: p.To.As4()}
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { _ = unix.Sendto(int(fd), p.Bytes, unix.MSG_DONTWAIT, address) })
}

// Close makes later calls of Send do nothing.
func (s *Sender) Close() error {
	if s.v6 != nil {
		s.v6.Close()
	}
	return s.v4.Close()
}
