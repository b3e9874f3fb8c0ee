//go:build linux && cgo

package ibverbs

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// goConstants are the constants of Go's that must equal those of the headers.
var goConstants = map[string]any{
	"IBV_QPT_RC": driver.RC, "IBV_QPT_UC": driver.UC, "IBV_QPT_UD": driver.UD,

	"IBV_QPS_RESET": driver.StateReset, "IBV_QPS_INIT": driver.StateInit, "IBV_QPS_RTR": driver.StateRTR,
	"IBV_QPS_RTS": driver.StateRTS, "IBV_QPS_SQD": driver.StateSQDrained, "IBV_QPS_SQE": driver.StateSQError,
	"IBV_QPS_ERR": driver.StateError,

	"IBV_QP_STATE": driver.AttrState, "IBV_QP_ACCESS_FLAGS": driver.AttrAccess,
	"IBV_QP_PKEY_INDEX": driver.AttrPKeyIndex, "IBV_QP_PORT": driver.AttrPort, "IBV_QP_QKEY": driver.AttrQKey,
	"IBV_QP_AV": driver.AttrPath, "IBV_QP_PATH_MTU": driver.AttrMTU, "IBV_QP_TIMEOUT": driver.AttrTimeout,
	"IBV_QP_RETRY_CNT": driver.AttrRetries, "IBV_QP_RNR_RETRY": driver.AttrRNRRetries,
	"IBV_QP_RQ_PSN": driver.AttrRecvPSN, "IBV_QP_MAX_QP_RD_ATOMIC": driver.AttrMaxReadsOut,
	"IBV_QP_MIN_RNR_TIMER": driver.AttrMinRNRTimer, "IBV_QP_SQ_PSN": driver.AttrSendPSN,
	"IBV_QP_MAX_DEST_RD_ATOMIC": driver.AttrMaxReadsIn, "IBV_QP_DEST_QPN": driver.AttrDestQP,

	"IBV_ACCESS_LOCAL_WRITE": driver.AccessLocalWrite, "IBV_ACCESS_REMOTE_WRITE": driver.AccessRemoteWrite,
	"IBV_ACCESS_REMOTE_READ": driver.AccessRemoteRead, "IBV_ACCESS_REMOTE_ATOMIC": driver.AccessRemoteAtomic,
	"IBV_ACCESS_MW_BIND": driver.AccessWindowBind, "IBV_ACCESS_ON_DEMAND": driver.AccessOnDemand,
	"IBV_ACCESS_FLUSH_GLOBAL": driver.AccessFlushVisibility, "IBV_ACCESS_FLUSH_PERSISTENT": driver.AccessFlushPersistence,
	"IBV_ACCESS_RELAXED_ORDERING": driver.AccessRelaxedOrdering,

	"IBV_WR_RDMA_WRITE": driver.OpWrite, "IBV_WR_RDMA_WRITE_WITH_IMM": driver.OpWriteImm,
	"IBV_WR_SEND": driver.OpSend, "IBV_WR_SEND_WITH_IMM": driver.OpSendImm, "IBV_WR_RDMA_READ": driver.OpRead,
	"IBV_WR_ATOMIC_CMP_AND_SWP": driver.OpCompareSwap, "IBV_WR_ATOMIC_FETCH_AND_ADD": driver.OpFetchAdd,
	"IBV_WR_LOCAL_INV": driver.OpLocalInvalidate, "IBV_WR_BIND_MW": driver.OpBind,
	"IBV_WR_SEND_WITH_INV": driver.OpSendInvalidate, "IBV_WR_FLUSH": driver.OpFlush,
	"IBV_WR_ATOMIC_WRITE": driver.OpAtomicWrite,

	"IBV_QP_EX_WITH_RDMA_WRITE": builder(driver.OpWrite), "IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM": builder(driver.OpWriteImm),
	"IBV_QP_EX_WITH_SEND": builder(driver.OpSend), "IBV_QP_EX_WITH_SEND_WITH_IMM": builder(driver.OpSendImm),
	"IBV_QP_EX_WITH_RDMA_READ": builder(driver.OpRead), "IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP": builder(driver.OpCompareSwap),
	"IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD": builder(driver.OpFetchAdd), "IBV_QP_EX_WITH_BIND_MW": builder(driver.OpBind),
	"IBV_QP_EX_WITH_LOCAL_INV":     builder(driver.OpLocalInvalidate),
	"IBV_QP_EX_WITH_SEND_WITH_INV": builder(driver.OpSendInvalidate),

	"IBV_SEND_FENCE": driver.Fence, "IBV_SEND_SIGNALED": driver.Signaled, "IBV_SEND_SOLICITED": driver.Solicited,
	"IBV_SEND_INLINE": driver.Inline, "sizeof(struct ibv_grh)": driver.GRHSize,

	"IBV_WC_SEND": driver.WCSend, "IBV_WC_RDMA_WRITE": driver.WCWrite, "IBV_WC_RDMA_READ": driver.WCRead,
	"IBV_WC_COMP_SWAP": driver.WCCompareSwap, "IBV_WC_FETCH_ADD": driver.WCFetchAdd, "IBV_WC_BIND_MW": driver.WCBind,
	"IBV_WC_LOCAL_INV": driver.WCLocalInvalidate, "IBV_WC_FLUSH": driver.WCFlush,
	"IBV_WC_ATOMIC_WRITE": driver.WCAtomicWrite, "IBV_WC_RECV": driver.WCRecv,
	"IBV_WC_RECV_RDMA_WITH_IMM": driver.WCRecvWriteImm,

	"IBV_WC_GRH": driver.WCHasGRH, "IBV_WC_WITH_IMM": driver.WCHasImm, "IBV_WC_WITH_INV": driver.WCHasInvalidated,

	"IBV_WC_SUCCESS": driver.StatusSuccess, "IBV_WC_LOC_LEN_ERR": driver.StatusLocalLength,
	"IBV_WC_LOC_QP_OP_ERR": driver.StatusLocalOperation, "IBV_WC_LOC_PROT_ERR": driver.StatusLocalProtection,
	"IBV_WC_WR_FLUSH_ERR": driver.StatusFlushed, "IBV_WC_MW_BIND_ERR": driver.StatusWindowBind,
	"IBV_WC_BAD_RESP_ERR": driver.StatusBadResponse, "IBV_WC_LOC_ACCESS_ERR": driver.StatusLocalAccess,
	"IBV_WC_REM_INV_REQ_ERR": driver.StatusRemoteInvalidRequest, "IBV_WC_REM_ACCESS_ERR": driver.StatusRemoteAccess,
	"IBV_WC_REM_OP_ERR": driver.StatusRemoteOperation, "IBV_WC_RETRY_EXC_ERR": driver.StatusRetriesExceeded,
	"IBV_WC_RNR_RETRY_EXC_ERR": driver.StatusRNRRetriesExceeded, "IBV_WC_FATAL_ERR": driver.StatusFatal,
	"IBV_WC_GENERAL_ERR": driver.StatusGeneral,

	"IBV_PORT_DOWN": driver.PortDown, "IBV_PORT_INIT": driver.PortInit, "IBV_PORT_ARMED": driver.PortArmed,
	"IBV_PORT_ACTIVE": driver.PortActive,

	"IBV_GID_TYPE_IB": driver.GIDInfiniBand, "IBV_GID_TYPE_ROCE_V1": driver.GIDRoCEv1,
	"IBV_GID_TYPE_ROCE_V2": driver.GIDRoCEv2,

	"IBV_EVENT_CQ_ERR": driver.EventCQError, "IBV_EVENT_QP_FATAL": driver.EventQPFatal,
	"IBV_EVENT_QP_REQ_ERR": driver.EventQPRequestError, "IBV_EVENT_QP_ACCESS_ERR": driver.EventQPAccessError,
	"IBV_EVENT_COMM_EST": driver.EventEstablished, "IBV_EVENT_SQ_DRAINED": driver.EventSQDrained,
	"IBV_EVENT_PATH_MIG": driver.EventPathMigrated, "IBV_EVENT_PATH_MIG_ERR": driver.EventPathMigrationError,
	"IBV_EVENT_DEVICE_FATAL": driver.EventDeviceFatal, "IBV_EVENT_PORT_ACTIVE": driver.EventPortActive,
	"IBV_EVENT_PORT_ERR": driver.EventPortError, "IBV_EVENT_LID_CHANGE": driver.EventLIDChange,
	"IBV_EVENT_PKEY_CHANGE": driver.EventPKeyChange, "IBV_EVENT_SM_CHANGE": driver.EventSMChange,
	"IBV_EVENT_SRQ_ERR": driver.EventSRQError, "IBV_EVENT_SRQ_LIMIT_REACHED": driver.EventSRQLimit,
	"IBV_EVENT_QP_LAST_WQE_REACHED": driver.EventLastWQEReached,
	"IBV_EVENT_CLIENT_REREGISTER":   driver.EventClientReregister, "IBV_EVENT_GID_CHANGE": driver.EventGIDChange,

	"RDMA_CM_EVENT_ADDR_RESOLVED": CMAddrResolved, "RDMA_CM_EVENT_ADDR_ERROR": CMAddrError,
	"RDMA_CM_EVENT_ROUTE_RESOLVED": CMRouteResolved, "RDMA_CM_EVENT_ROUTE_ERROR": CMRouteError,
	"RDMA_CM_EVENT_CONNECT_REQUEST": CMConnectRequest, "RDMA_CM_EVENT_CONNECT_RESPONSE": CMConnectResponse,
	"RDMA_CM_EVENT_CONNECT_ERROR": CMConnectError, "RDMA_CM_EVENT_UNREACHABLE": CMUnreachable,
	"RDMA_CM_EVENT_REJECTED": CMRejected, "RDMA_CM_EVENT_ESTABLISHED": CMEstablished,
	"RDMA_CM_EVENT_DISCONNECTED": CMDisconnected, "RDMA_CM_EVENT_DEVICE_REMOVAL": CMDeviceRemoval,
	"RDMA_CM_EVENT_ADDR_CHANGE": CMAddrChange, "RDMA_CM_EVENT_TIMEWAIT_EXIT": CMTimewaitExit,
}

func builder(op driver.Op) uint64 { return uint64(opSet(1 << op).sendOpsFlags()) }

var (
	constantLine = regexp.MustCompile(`(?m)^\t(VB_\w+) =`)
	structBlock  = regexp.MustCompile(`(?ms)^(struct vb_\w+) \{ // (start of |end of )?([^\n]+)\n(.*?)\n\};`)
	fieldName    = regexp.MustCompile(`(\w+)(\[\d+\])?;$`)
	// The native flush came with rdma-core 45. Stage core65 of dev/test-rdma checks these.
	aboutFlush = regexp.MustCompile(`wr_flush|_FLUSH(_GLOBAL|_PERSISTENT|_RANGE)?\b`)
)

// claims lists, as C expressions, everything that the package assumes about the headers.
func claims(t *testing.T, declarations string) (all []string) {
	claim := func(format string, args ...any) { all = append(all, fmt.Sprintf(format, args...)) }
	for name, value := range goConstants {
		claim("%s == %d", name, value)
	}
	constants := constantLine.FindAllStringSubmatch(declarations, -1)
	require.Len(t, constants, strings.Count(declarations, "\tVB_"))
	for _, match := range constants {
		theirs := strings.TrimPrefix(match[1], "VB_")
		if !strings.HasPrefix(theirs, "RDMA_") {
			theirs = "IBV_" + theirs
		}
		claim("(int)%s == (int)%s", match[1], theirs)
	}
	structs := structBlock.FindAllStringSubmatch(declarations, -1)
	require.Len(t, structs, strings.Count(declarations, "\nstruct "))
	for _, match := range structs {
		ours, part, theirs, offset := match[1], match[2], match[3], "offsetof"
		switch part {
		case "":
			claim("sizeof(%s) == sizeof(%s)", ours, theirs)
			claim("_Alignof(%s) == _Alignof(%s)", ours, theirs)
		case "end of ":
			offset = "FROM_END"
		}
		for line := range strings.SplitSeq(match[4], "\n") {
			name := fieldName.FindStringSubmatch(line)
			require.NotNil(t, name, line)
			if field := name[1]; field[0] != '_' {
				claim("%s(%s, %s) == %[1]s(%[4]s, %[3]s)", offset, ours, field, theirs)
				claim("sizeof(MEMBER(%s, %s)) == sizeof(MEMBER(%s, %[2]s))", ours, field, theirs)
			}
		}
	}
	return all
}

func TestDeclarationsMatchTheInstalledHeaders(t *testing.T) {
	needRDMA(t)
	include := filepath.Join(cmp.Or(os.Getenv("VERBENA_TEST_RDMA_CORE"), "/usr"), "include")
	read := func(name string) string {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		return string(text)
	}
	header := read(filepath.Join(include, "infiniband/verbs.h"))
	const extendedSpeed = "active_speed_ex" // older headers lack it too
	hasFlush, hasSpeed := strings.Contains(header, "wr_flush"), strings.Contains(header, extendedSpeed)
	program := `#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include "cmabi.h"
#define MEMBER(type, field) __typeof__(((type *)0)->field)
#define FROM_END(type, field) (sizeof(type) - offsetof(type, field))
_Static_assert(0, "the compiler checks");
`
	for _, claim := range claims(t, read("abi.h")+read("cmabi.h")) {
		if (hasFlush || !aboutFlush.MatchString(claim)) && (hasSpeed || !strings.Contains(claim, extendedSpeed)) {
			program += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", claim)
		}
	}
	compile := exec.CommandContext(t.Context(), cmp.Or(os.Getenv("CC"), "cc"),
		"-fsyntax-only", "-I.", "-I"+include, "-xc", "-")
	compile.Stdin, compile.Env = strings.NewReader(program), append(os.Environ(), "LC_ALL=C")
	output, err := compile.CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(output), "the compiler checks", err)
	require.Equal(t, 1, strings.Count(string(output), "error:"), "%s", output)
}
