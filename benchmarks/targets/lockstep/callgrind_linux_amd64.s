#include "textflag.h"

// Valgrind takes four rotations that cancel out, and then an exchange of BX with itself, as a
// request. AX points at its number and five arguments, which these requests do not use.
TEXT ·tellCallgrind(SB), NOSPLIT, $48-8
	MOVQ request+0(FP), AX
	MOVQ AX, 0(SP)
	MOVQ SP, AX
	XORL DX, DX
	ROLQ $3, DI
	ROLQ $13, DI
	ROLQ $61, DI
	ROLQ $51, DI
	XCHGQ BX, BX
	RET
