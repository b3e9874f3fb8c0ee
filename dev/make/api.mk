# make api            compare the public API with the baselines in dev/api/, and fail if it differs
# make api-update     rewrite the baselines
# make check-install  depend on the committed HEAD from outside, and install the command

.PHONY: api api-update check-install

API_BASELINES = ../..=verbena.txt ../../prometheus=prometheus.txt ../../vgrpc=vgrpc.txt

api:
	@$(GO) run -C dev/api . $(API_BASELINES)

api-update:
	@$(GO) run -C dev/api . -update $(API_BASELINES)

check-install:
	@dev/check-install
