# A boot sector for `--disk`. It prints EFA if the card is on bus 1, and then W if it could overwrite itself.
	.code16
	xor %ax, %ax
	mov %ax, %es
	mov %dl, %bl

	# Read the ids of 01:00.0 through PCI's configuration ports.
	mov $0x80010000, %eax
	mov $0xcf8, %dx
	out %eax, %dx
	mov $0xcfc, %dx
	in %dx, %eax
	cmp $0xefa21d0f, %eax
	jne 1f
	mov $0x3f8, %dx
	.irp letter, 0x45, 0x46, 0x41
	mov $\letter, %al
	out %al, %dx
	.endr

	# Have the BIOS write one sector of other bytes.
1:	mov %bl, %dl
	mov $0x0301, %ax
	mov $1, %cx
	xor %dh, %dh
	mov $0x400, %bx
	int $0x13
	jc 2f
	mov $0x3f8, %dx
	mov $0x57, %al
	out %al, %dx

	# Switch off through the q35 machine's ACPI port.
2:	mov $0x604, %dx
	mov $0x2000, %ax
	out %ax, %dx
	jmp .

	.org 510
	.word 0xaa55
