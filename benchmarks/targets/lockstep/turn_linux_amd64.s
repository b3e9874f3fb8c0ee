#include "textflag.h"

#define SYS_read 0
#define SYS_write 1
#define SYS_poll 7
#define POLLIN 1

TEXT ·uncountedPoll(SB), NOSPLIT, $8-24
	MOVQ fd+0(FP), AX
	MOVL AX, 0(SP)
	MOVL $POLLIN, 4(SP)
	MOVQ SP, DI
	MOVQ $1, SI
	MOVQ milliseconds+8(FP), DX
	MOVQ $SYS_poll, AX
	SYSCALL
	MOVQ AX, ret+16(FP)
	RET

TEXT ·uncountedReadByte(SB), NOSPLIT, $8-16
	MOVQ fd+0(FP), DI
	MOVQ SP, SI
	MOVQ $1, DX
	MOVQ $SYS_read, AX
	SYSCALL
	MOVQ AX, ret+8(FP)
	RET

TEXT ·uncountedWriteByte(SB), NOSPLIT, $8-16
	MOVQ fd+0(FP), DI
	MOVQ SP, SI
	MOVQ $1, DX
	MOVQ $SYS_write, AX
	SYSCALL
	MOVQ AX, ret+8(FP)
	RET
