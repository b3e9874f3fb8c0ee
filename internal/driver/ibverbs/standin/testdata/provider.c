// A provider's file. The driver tells providers apart by where this function lies.
int stub_poll_cq(void) { return 0; }
