package supervisor

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/peer"
)

// sharesSocket is where the agent tells a supervisor of its run's shares. The name has the version of the messages in it.
func sharesSocket(folder string) string { return filepath.Join(folder, "shares-1.sock") }

type sharesRequest struct {
	Shares []confine.Share
	// WantsView leaves the shares as they are. The answer is the files of the run's view.
	WantsView bool
}

type sharesResponse struct {
	Problems []string
	Failure  string
}

// SetShares is [confine.Mounts.SetShares] for the run whose supervisor was started with folder.
func SetShares(ctx context.Context, folder string, shares []confine.Share) (problems []string, err error) {
	conn, err := peer.Dial(ctx, sharesSocket(folder))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := gob.NewEncoder(conn).Encode(sharesRequest{Shares: shares}); err != nil {
		return nil, err
	}
	var response sharesResponse
	if err := gob.NewDecoder(conn).Decode(&response); err != nil {
		return nil, err
	}
	if response.Failure != "" {
		return nil, errors.New(response.Failure)
	}
	return response.Problems, nil
}

// OpenView returns the view of the run whose supervisor was started with folder, once that is made.
// Ask only for a nested run: the supervisor of an earlier version would take this for an empty list of shares.
func OpenView(ctx context.Context, folder string) (View, error) {
	conn, err := peer.Dial(ctx, sharesSocket(folder))
	if err != nil {
		return View{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := gob.NewEncoder(conn).Encode(sharesRequest{WantsView: true}); err != nil {
		return View{}, err
	}
	files, err := ReceiveFiles(conn)
	if err != nil || len(files) != 2 {
		confine.CloseAll(files)
		return View{}, cmp.Or(err, io.ErrUnexpectedEOF)
	}
	return View{Namespace: files[0], Root: files[1]}, nil
}

// serveShares answers the agent, one request at a time.
func serveShares(mounts *confine.Mounts) {
	listener, err := net.FileListener(os.NewFile(sharesFD, "shares"))
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			answerShares(conn, mounts)
		}
	}
}

func answerShares(conn net.Conn, mounts *confine.Mounts) {
	defer conn.Close()
	if caller, err := peer.Of(conn.(*net.UnixConn)); err != nil || caller.UID != 0 {
		return
	}
	var request sharesRequest
	if gob.NewDecoder(conn).Decode(&request) != nil {
		return
	}
	if request.WantsView {
		_ = SendFiles(conn.(*net.UnixConn), int(mounts.Namespace.Fd()), int(mounts.Root.Fd())) // the agent may have gone
		return
	}
	var response sharesResponse
	var err error
	if response.Problems, err = mounts.SetShares(request.Shares); err != nil {
		response.Failure = err.Error()
	}
	_ = gob.NewEncoder(conn).Encode(response) // with no answer, the agent ends the run
}

// HasStaging reports whether the supervisor that was started with folder is of a version that holds one.
func HasStaging(folder string) bool {
	_, err := os.Stat(sharesSocket(folder))
	return err == nil
}

// StagingOf opens the staging that the supervisor with a pid holds.
func StagingOf(pid int) (*confine.Staging, error) {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/fd/%d", pid, stagingFD))
	if err != nil {
		return nil, err
	}
	return confine.OpenStaging(namespace)
}
