package bpf

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/cilium/ebpf"
)

func toAddress(addr netip.Addr) (a hooksAddress) {
	b := addr.As16()
	for i := range a.Word {
		a.Word[i] = binary.NativeEndian.Uint32(b[4*i:])
	}
	return a
}

func (a hooksAddress) addr() netip.Addr {
	var b [16]byte
	for i, word := range a.Word {
		binary.NativeEndian.PutUint32(b[4*i:], word)
	}
	return netip.AddrFrom16(b).Unmap()
}

// each visits a map's entries. If entries go meanwhile, some are visited twice.
func each[K comparable, V comparable](m *ebpf.Map, visit func(K, *V)) error {
	var key K
	var value V
	entries := m.Iterate()
	for entries.Next(&key, &value) {
		visit(key, &value)
	}
	return entries.Err()
}

func addIfMissing[K comparable, V comparable](m *ebpf.Map, key K, value V) error {
	if err := m.Update(&key, &value, ebpf.UpdateNoExist); !errors.Is(err, ebpf.ErrKeyExist) {
		return err
	}
	return nil
}

func remove[K comparable](m *ebpf.Map, key K) error {
	if err := m.Delete(&key); !errors.Is(err, ebpf.ErrKeyNotExist) {
		return err
	}
	return nil
}

func removeIf[K comparable, V comparable](m *ebpf.Map, doomed func(K, *V) bool) error {
	var keys []K
	err := each(m, func(key K, value *V) {
		if doomed(key, value) {
			keys = append(keys, key)
		}
	})
	for _, key := range keys {
		err = errors.Join(err, remove(m, key))
	}
	return err
}
