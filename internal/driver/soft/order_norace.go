//go:build linux && !race

package soft

func beforeSending() {}

func afterReceiving() {}
