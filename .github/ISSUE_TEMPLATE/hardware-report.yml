name: Hardware report
description: Tell us how Verbena ran on your card, whether it passed or not
title: "Hardware: "
labels: [hardware]
body:
  - type: markdown
    attributes:
      value: |
        Run the self-test, on two hosts if you have them:

        ```sh
        verbena selftest -listen :7471     # on one host
        verbena selftest ITS_ADDRESS       # on the other; with no address it tests one host
        ```

        It writes `verbena-selftest.txt` and `verbena-selftest.json`. They name the cards, firmware, library
        and kernel, and leave out addresses and host names. This issue is public, so read them first.
  - type: input
    id: card
    attributes:
      label: Card
      description: The name that it is sold under. The report has only its PCI ids.
      placeholder: ConnectX-7, 400 Gb/s InfiniBand
    validations:
      required: true
  - type: dropdown
    id: outcome
    attributes:
      label: Outcome
      options:
        - Passed
        - Passed, but much slower than perftest
        - A check failed or timed out
        - The program or the host crashed
        - It found no card to test
    validations:
      required: true
  - type: textarea
    id: text
    attributes:
      label: verbena-selftest.txt
      description: Paste the file. After a crash it names the check that was running.
      render: text
    validations:
      required: true
  - type: textarea
    id: json
    attributes:
      label: verbena-selftest.json
      description: Drag the file here.
  - type: textarea
    id: setting
    attributes:
      label: Fabric and setting
      description: >-
        A switch or a direct cable; PFC or ECN; bare metal, a virtual function or a container; a vendor's
        driver or the distribution's. If you add output of dmesg, "verbena doctor" or "verbena devices",
        take the addresses out of it yourself.
