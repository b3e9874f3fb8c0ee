//go:build linux && cgo

package ibverbs

import "regexp"

// softRoCEVendor is what rxe reports in place of a maker's number. Older kernels report 0, as do
// drivers of real cards that leave the field unset.
const softRoCEVendor = 0xffffff

// A provider is installed as lib<name>-rdmav<ABI>.so, which for some is a link to lib<name>.so.1.
var providerFile = regexp.MustCompile(`^lib(\w+?)(-rdmav\d+)?\.so`)

// providerName names the provider from the file that holds its code. A device's name would not do,
// since udev and administrators change it, nor its vendor, who may have several providers.
func providerName(file string, vendor uint32) string {
	if match := providerFile.FindStringSubmatch(file); match != nil && match[1] != "ibverbs" {
		return match[1]
	}
	if vendor == softRoCEVendor {
		return "rxe"
	}
	return ""
}
