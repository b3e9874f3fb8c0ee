package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

var errNoFigures = errors.New("no figures found")

func rateSample(perSecond float64, size int) sample {
	return sample{rate: perSecond, mean: 1e9 / perSecond, bandwidth: perSecond * float64(size)}
}

// lastNumbers reads the last line that consists of n numbers.
func lastNumbers(output string, n int) ([]float64, error) {
	for _, line := range slices.Backward(strings.Split(output, "\n")) {
		fields := strings.Fields(strings.ReplaceAll(line, ",", " "))
		var numbers []float64
		for _, field := range fields {
			if number, err := strconv.ParseFloat(field, 64); err == nil {
				numbers = append(numbers, number)
			}
		}
		if len(fields) == n && len(numbers) == n {
			return numbers, nil
		}
	}
	return nil, errNoFigures
}

// ucx is a test of UCX's tagged messages on shared memory.
func ucx(test string, size int) *probe {
	const transports = "UCX_TLS=posix,cma,self"
	protocols := [][]string{{transports}}
	if size >= 4*kib {
		// Which is faster, one copy by the kernel or two through a ring, depends on the processor.
		protocols = append(protocols, []string{transports, "UCX_RNDV_THRESH=inf"},
			[]string{transports, "UCX_RNDV_THRESH=inf", "UCX_MM_SEG_SIZE=32k"})
	}
	variants := []variant{{env: protocols[0]}}
	for _, env := range protocols { // UCX never yields, so it suffers when both ends land on one core
		variants = append(variants, variant{env, []string{"-c", "0"}, []string{"-c", "1"}})
	}
	return tool{
		name: "UCX " + test, usual: hostTime, first: min(100_000, max(256*mib/size, minIterations)),
		variants: slices.Repeat(variants, 2), // lest one unlucky trial rule out the best
		commands: func(_ context.Context, _ *rig, port string, iterations int) (server, client []string, err error) {
			server = []string{"ucx_perftest", "-p", port}
			return server, append(slices.Clone(server), "-t", test, "-s", fmt.Sprint(size),
				"-n", fmt.Sprint(iterations), "-w", fmt.Sprint(iterations/5+1), "-f", "-v"), nil
		},
		parse: func(output string) (sample, error) { return parseUCX(output, size) },
	}.probe()
}

// parseUCX reads iterations, three latencies in µs, two bandwidths and two rates.
func parseUCX(output string, size int) (sample, error) {
	numbers, err := lastNumbers(output, 8)
	if err != nil {
		return nil, err
	}
	perSecond := numbers[7]
	if overall := numbers[3]; overall > 100 {
		perSecond = 1e6 / overall // the rate is printed as a whole number
	}
	s := rateSample(perSecond, size)
	s[median] = 2 * 1000 * numbers[1] // tag_lat reports half a round trip
	return s, nil
}

// pingpong is rdma-core's example, which sleeps on events if it is given -e.
func pingpong(at site, flags ...string) *probe {
	return pingpongTool(at, strings.Join(append([]string{"ibv_rc_pingpong"}, flags...), " "), append([]string{"ibv_rc_pingpong"}, flags...))
}

// ourPingpong is examples/pingpong, which is the same program on Verbena's verbs layer.
func ourPingpong(at site) *probe {
	return pingpongTool(at, "Verbena", []string{companion("pingpong"), "rc"})
}

// companion is the path of a program that make builds beside this one.
func companion(name string) string {
	self, _ := os.Executable() // if that fails, so does starting the program
	return filepath.Join(filepath.Dir(self), name)
}

func pingpongTool(at site, name string, program []string) *probe {
	first := 500
	if at.modelled {
		first = 10_000
	}
	return tool{
		name: name, site: at, usual: at.usual(), first: first, variants: []variant{{}},
		commands: func(ctx context.Context, r *rig, port string, iterations int) (server, client []string, err error) {
			card, mtu, err := at.cardFlags(ctx, r, "-g")
			args := slices.Concat(program, card, []string{"-p", port, "-m", fmt.Sprint(mtu), "-s", "64", "-n", fmt.Sprint(iterations)})
			return args, args, err
		},
		parse: parsePingpong,
	}.probe()
}

func parsePingpong(output string) (sample, error) {
	for line := range strings.Lines(output) {
		var iterations int
		var seconds, micros float64
		if _, err := fmt.Sscanf(line, "%d iters in %f seconds = %f usec/iter", &iterations, &seconds, &micros); err == nil {
			return rateSample(1e6/micros, 64), nil
		}
	}
	return nil, errNoFigures
}

// postList is how many requests perftest posts at once, at its fastest for small messages.
const postList = 32

// perftest is one of perftest's bandwidth programs.
func perftest(at site, program string, size int) *probe {
	common, first, listedBelow := []string{"-F", "-N", "-s", fmt.Sprint(size)}, min(4096, 16*mib/size), kib
	if at.modelled { // it has no ibv_wr_* interface, and is fast enough for posting to matter at larger sizes
		common, first, listedBelow = append(common, "--use_old_post_send"), max(min(200_000, 2048*mib/size), minIterations), 64*kib
	}
	variants, multiple := []variant{{}}, 1
	if size < listedBelow {
		list := []string{"-l", fmt.Sprint(postList), "-Q", fmt.Sprint(postList)}
		if program == "ib_send_bw" {
			list = append(list, "--recv_post_list", fmt.Sprint(postList))
		}
		variants, multiple = append(variants, variant{server: list, client: list}), postList
		if at.modelled {
			deep := append(slices.Clone(list), "-t", "512")
			variants = append(variants, variant{server: deep, client: deep})
		}
	}
	return tool{
		name: program, site: at, usual: at.usual(), first: first, variants: variants,
		commands: func(ctx context.Context, r *rig, port string, iterations int) (server, client []string, err error) {
			card, _, err := at.cardFlags(ctx, r, "-x")
			rounded := (iterations + multiple - 1) / multiple * multiple
			args := slices.Concat([]string{program, "-p", port, "-n", fmt.Sprint(rounded)}, common, card)
			return args, args, err
		},
		parse: func(output string) (sample, error) { return parsePerftest(output, size) },
	}.probe()
}

// parsePerftest reads the size, iterations, peak and mean MiB a second, and millions a second.
func parsePerftest(output string, size int) (sample, error) {
	numbers, err := lastNumbers(output, 5)
	switch {
	case err != nil:
		return nil, err
	case numbers[3] == 0:
		return nil, errUncalibrated
	case size < kib: // take the column that has more digits
		return rateSample(numbers[4]*1e6, size), nil
	}
	return rateSample(numbers[3]*mib/float64(size), size), nil
}
