package channel

import (
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// handshakeConfig says what the endpoint offers to a peer, on one transport or on Auto. The caller
// adds the TLS configuration of its role.
func (ep *Endpoint) handshakeConfig(transport Transport, stream bool) handshake.Config {
	settings := ep.settings
	config := handshake.Config{
		Stream:   stream,
		PlainTCP: settings.PlainTCP,
		Timeout:  settings.HandshakeTimeout,
		Limits:   handshake.Limits{Window: settings.Window, MaxMessage: settings.MaxMessageSize},
		Host:     ep.host,
		History:  &ep.paths,
		Features: wire.Features{
			wire.FeaturePullAhead, wire.FeatureBareFrames, wire.FeatureYield, wire.FeatureRoutes, wire.FeatureFrameCredit, wire.FeatureShortProbe,
		},
		Folder:     settings.sharing.Folder != "",
		Start:      settings.hooks.Start,
		MaxVersion: settings.hooks.MaxVersion,
	}
	if !settings.disabled.rails {
		config.Features = append(config.Features, wire.FeatureRails)
	}
	if !settings.hooks.NeedsSoftDevice() {
		config.Features = append(config.Features, wire.FeatureNativeSHM, wire.FeatureNativeTCP, wire.FeatureBareStream)
	}
	if transport != Auto {
		config.Only = wire.Transport(transport)
	}
	return config
}

// rejections gives the handshake's reasons in their exported form.
func rejections(passedOver []handshake.Rejection) []Rejection {
	var all []Rejection
	for _, r := range passedOver {
		all = append(all, Rejection{Transport(r.Transport), r.Err})
	}
	return all
}
