//go:build linux

package ibverbs

/*
#cgo CFLAGS: -D_GNU_SOURCE
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// The reason is fetched in the same call, because dlerror is per thread.
static void *vb_load(const char *name, char *reason, size_t size) {
	void *library = dlopen(name, RTLD_NOW);
	if (!library) snprintf(reason, size, "%s", dlerror());
	return library;
}

static uintptr_t vb_symbol(void *library, const char *name, const char *version) {
#ifdef __GLIBC__
	return (uintptr_t)dlvsym(library, name, version);
#else
	return (uintptr_t)dlsym(library, name);
#endif
}

static const char *vb_file(uintptr_t symbol) {
	Dl_info info;
	return dladdr((void *)symbol, &info) ? info.dli_fname : "";
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"path/filepath"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A function is the address of a C function.
type function = C.uintptr_t

// fileOf names the file that holds f, with links followed. It is empty if that is unknown.
func fileOf(f function) string {
	file := C.GoString(C.vb_file(f))
	if file == "" {
		return ""
	}
	if target, err := filepath.EvalSymlinks(file); err == nil {
		file = target
	}
	return filepath.Base(file)
}

// A symbol says where to store one version of a library's function.
type symbol struct {
	to      *function
	name    string
	version string
}

// link loads a library and resolves its symbols. A library that links is never unloaded, because
// providers keep pointers into it.
func link(soname, debianPackage string, symbols []symbol) error {
	name := C.CString(soname)
	defer C.free(unsafe.Pointer(name))
	var reason [512]C.char
	handle := C.vb_load(name, &reason[0], C.size_t(len(reason)))
	if handle == nil {
		return fmt.Errorf("%w: %s; install rdma-core (on Debian, %s)",
			driver.ErrNoLibrary, C.GoString(&reason[0]), debianPackage)
	}
	for _, s := range symbols {
		name, version := C.CString(s.name), C.CString(s.version)
		*s.to = C.vb_symbol(handle, name, version)
		C.free(unsafe.Pointer(name))
		C.free(unsafe.Pointer(version))
		if *s.to == 0 {
			release := driver.ReleaseOf(fileOf(*symbols[0].to))
			C.dlclose(handle)
			if release.Major > 0 && release.Major < driver.OldestRelease {
				return &driver.OldLibraryError{Library: soname, Release: release}
			}
			return fmt.Errorf("%w: %s lacks %s@%s; install rdma-core %d or later",
				driver.ErrNoLibrary, soname, s.name, s.version, driver.OldestRelease)
		}
	}
	return nil
}

// A library is a loaded libibverbs.
type library struct {
	getDeviceList, freeDeviceList, openDevice, closeDevice function
	queryDevice, queryPort, queryPKey                      function
	queryGID, queryGIDTable                                function
	getAsyncEvent, ackAsyncEvent                           function
	allocPD, deallocPD, regMR, deregMR                     function
	createCompChannel, destroyCompChannel                  function
	createCQ, destroyCQ, getCQEvent, ackCQEvents           function
	createSRQ, modifySRQ, destroySRQ                       function
	createQP, modifyQP, queryQP, destroyQP, qpToQPEx       function
	createAH, initAHFromWC, destroyAH                      function
	attachMcast, detachMcast                               function

	release driver.Release
	probed  sync.Map // of driver.DeviceAttr to the driver.Capability that a probe added
}

func (l *library) symbols() []symbol {
	const classic = "IBVERBS_1.1" // most of these exist at 1.0 too, with other structs
	return []symbol{
		{&l.getDeviceList, "ibv_get_device_list", classic},
		{&l.freeDeviceList, "ibv_free_device_list", classic},
		{&l.openDevice, "ibv_open_device", classic},
		{&l.closeDevice, "ibv_close_device", classic},
		{&l.queryDevice, "ibv_query_device", classic},
		{&l.queryPort, "ibv_query_port", classic},
		{&l.queryGIDTable, "_ibv_query_gid_table", "IBVERBS_1.11"},
		{&l.queryGID, "_ibv_query_gid_ex", "IBVERBS_1.11"},
		{&l.queryPKey, "ibv_query_pkey", classic},
		{&l.getAsyncEvent, "ibv_get_async_event", classic},
		{&l.ackAsyncEvent, "ibv_ack_async_event", classic},
		{&l.allocPD, "ibv_alloc_pd", classic},
		{&l.deallocPD, "ibv_dealloc_pd", classic},
		{&l.regMR, "ibv_reg_mr_iova2", "IBVERBS_1.8"},
		{&l.deregMR, "ibv_dereg_mr", classic},
		{&l.createCompChannel, "ibv_create_comp_channel", "IBVERBS_1.0"},
		{&l.destroyCompChannel, "ibv_destroy_comp_channel", "IBVERBS_1.0"},
		{&l.createCQ, "ibv_create_cq", classic},
		{&l.destroyCQ, "ibv_destroy_cq", classic},
		{&l.getCQEvent, "ibv_get_cq_event", classic},
		{&l.ackCQEvents, "ibv_ack_cq_events", classic},
		{&l.createSRQ, "ibv_create_srq", classic},
		{&l.modifySRQ, "ibv_modify_srq", classic},
		{&l.destroySRQ, "ibv_destroy_srq", classic},
		{&l.createQP, "ibv_create_qp", classic},
		{&l.modifyQP, "ibv_modify_qp", classic},
		{&l.queryQP, "ibv_query_qp", classic},
		{&l.destroyQP, "ibv_destroy_qp", classic},
		{&l.qpToQPEx, "ibv_qp_to_qp_ex", "IBVERBS_1.6"},
		{&l.createAH, "ibv_create_ah", classic},
		{&l.initAHFromWC, "ibv_init_ah_from_wc", classic},
		{&l.destroyAH, "ibv_destroy_ah", classic},
		{&l.attachMcast, "ibv_attach_mcast", classic},
		{&l.detachMcast, "ibv_detach_mcast", classic},
	}
}

var libraries sync.Map // of soname to *library

func (d Driver) load() (*library, error) {
	soname := cmp.Or(d.Library, "libibverbs.so.1")
	loaded, ok := libraries.Load(soname)
	if !ok {
		l := new(library)
		if err := link(soname, "libibverbs1 and ibverbs-providers", l.symbols()); err != nil {
			return nil, err
		}
		l.release = driver.ReleaseOf(fileOf(l.openDevice))
		loaded, _ = libraries.LoadOrStore(soname, l)
	}
	return loaded.(*library), nil
}

// Version loads the system's libibverbs and gives the name of its file, which ends in the release
// of rdma-core: "libibverbs.so.1.14.44.0", say. It is empty if the library cannot be loaded.
func Version() string {
	l, err := Driver{}.load()
	if err != nil {
		return ""
	}
	return fileOf(l.openDevice)
}
