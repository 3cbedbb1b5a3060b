"""Confines itself, and then runs a command: confine.py HOW ARGUMENT COMMAND...

refuse NUMBER[:THIRD_ARGUMENT]:ERRNO   a seccomp filter fails that system call
mdwe -                                 no memory may be both writable and executable
landlock -                             a Landlock ruleset forbids making block devices
"""
import ctypes, os, struct, sys

libc = ctypes.CDLL(None, use_errno=True)
how, argument, *command = sys.argv[1:]
if how == "refuse":
    *call, errno = map(int, argument.split(":"))
    LOAD, JUMP_IF_EQUAL, RETURN, ERRNO, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    program = []
    for i, (offset, value) in enumerate(zip((0, 32), call)):
        program += [(LOAD, 0, 0, offset), (JUMP_IF_EQUAL, 0, 2 * (len(call) - i) - 1, value)]
    program += [(RETURN, 0, 0, ERRNO | errno), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    PR_SET_SECCOMP, FILTER = 22, 2
    assert libc.prctl(PR_SET_SECCOMP, FILTER, struct.pack("HP", len(program), ctypes.addressof(code))) == 0
elif how == "mdwe":
    PR_SET_MDWE = 65
    assert libc.prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
else:
    CREATE_RULESET, RESTRICT_SELF, MAKE_BLOCK = 444, 446, 1 << 11
    assert libc.syscall(RESTRICT_SELF, libc.syscall(CREATE_RULESET, struct.pack("Q", MAKE_BLOCK), 8, 0), 0) == 0
os.execvp(command[0], command)
