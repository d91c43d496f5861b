// Counts the cards in sysfs, with Go's own system calls.
package main

import "os"

func main() {
	cards, _ := os.ReadDir("/sys/class/infiniband")
	os.Exit(len(cards))
}
