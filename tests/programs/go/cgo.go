// Counts the cards twice: through libibverbs, and in sysfs with Go's own system calls.
package main

// #cgo LDFLAGS: -libverbs
// #include <infiniband/verbs.h>
import "C"

import (
	"fmt"
	"os"
)

func main() {
	var count C.int
	C.ibv_get_device_list(&count)
	cards, _ := os.ReadDir("/sys/class/infiniband")
	fmt.Println("C sees", count, "and Go sees", len(cards))
}
