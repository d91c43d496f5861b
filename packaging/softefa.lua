-- Wireshark dissector for the captures of softefa. The framing is softefa's own, not SRD's.
-- Use: tshark -X lua_script:softefa.lua -r FILE, or copy it to Wireshark's folder of Lua plugins.

local VERSION, VERSION_OF_ACKS, FRAMING_BYTES = 1, 2, 80
local SEND, READ = 0, 1
local IS_RESPONSE, IS_LOST = 1, 2
local RDM_VERSION = 4

---@type table<integer, string>
local operations = { [SEND] = "send", [READ] = "read", [2] = "write" }

---@type table<integer, string>
local rdm_types = {
  [3] = "CTS", [4] = "CTSDATA", [5] = "READRSP", [7] = "EOR", [8] = "ATOMRSP", [9] = "HANDSHAKE",
  [10] = "RECEIPT", [11] = "READ_NACK", [12] = "PEER_ERROR",
  [64] = "EAGER_MSGRTM", [65] = "EAGER_TAGRTM", [66] = "MEDIUM_MSGRTM", [67] = "MEDIUM_TAGRTM",
  [68] = "LONGCTS_MSGRTM", [69] = "LONGCTS_TAGRTM", [70] = "EAGER_RTW", [71] = "LONGCTS_RTW",
  [72] = "SHORT_RTR", [73] = "LONGCTS_RTR", [74] = "WRITE_RTA", [75] = "FETCH_RTA", [76] = "COMPARE_RTA",
  [128] = "LONGREAD_MSGRTM", [129] = "LONGREAD_TAGRTM", [130] = "LONGREAD_RTW", [131] = "READ_RTR",
  [133] = "DC_EAGER_MSGRTM", [134] = "DC_EAGER_TAGRTM", [135] = "DC_MEDIUM_MSGRTM", [136] = "DC_MEDIUM_TAGRTM",
  [137] = "DC_LONGCTS_MSGRTM", [138] = "DC_LONGCTS_TAGRTM", [139] = "DC_EAGER_RTW", [140] = "DC_LONGCTS_RTW",
  [141] = "DC_WRITE_RTA", [142] = "RUNTCTS_MSGRTM", [143] = "RUNTCTS_TAGRTM", [144] = "RUNTCTS_RTW",
  [145] = "RUNTREAD_MSGRTM", [146] = "RUNTREAD_TAGRTM", [147] = "RUNTREAD_RTW",
}

-- Each is an offset, a length and a field. Numbers are little-endian.
---@type [integer, integer, ProtoField][]
local framing = {
  { 0, 1, ProtoField.uint8("softefa.version", "Version") },
  { 1, 1, ProtoField.bool("softefa.response", "Response to a read", 8, nil, IS_RESPONSE) },
  { 1, 1, ProtoField.bool("softefa.lost", "Never arrives", 8, nil, IS_LOST) },
  { 4, 4, ProtoField.uint32("softefa.length", "Payload length") },
  { 8, 16, ProtoField.ipv6("softefa.dst", "Destination card") },
  { 24, 16, ProtoField.ipv6("softefa.src", "Source card") },
  { 40, 8, ProtoField.uint64("softefa.address", "Remote address", base.HEX) },
  { 48, 4, ProtoField.uint32("softefa.rkey", "Remote key", base.HEX) },
  { 52, 4, ProtoField.uint32("softefa.total", "Length of the operation") },
  { 56, 4, ProtoField.uint32("softefa.offset", "Offset of this piece") },
  { 60, 4, ProtoField.uint32("softefa.piece", "Length of this piece") },
  { 64, 4, ProtoField.uint32("softefa.qkey", "Queue key", base.HEX) },
  { 68, 4, ProtoField.uint32("softefa.immediate", "Immediate data", base.HEX) },
  { 72, 2, ProtoField.uint16("softefa.requester", "Requesting QP") },
  { 74, 2, ProtoField.uint16("softefa.responder", "Responding QP") },
  { 76, 2, ProtoField.uint16("softefa.operation", "Operation", base.DEC, operations) },
  { 78, 2, ProtoField.bool("softefa.datagram", "UD", 16, nil, 1) },
  { 78, 2, ProtoField.bool("softefa.has_immediate", "Has immediate data", 16, nil, 2) },
  { 78, 2, ProtoField.bool("softefa.unsolicited", "Unsolicited write-receive", 16, nil, 4) },
}

-- An ACK is a protocol of its own, so that a filter or a sum over packets does not include it.
---@type [integer, integer, ProtoField][]
local ack_framing = {
  { 2, 2, ProtoField.uint16("softefa_ack.vendor_err", "vendor_err, or 0 for a positive ACK") },
  { 8, 16, ProtoField.ipv6("softefa_ack.dst", "Requesting card") },
  { 24, 16, ProtoField.ipv6("softefa_ack.src", "Responding card") },
  { 56, 4, ProtoField.uint32("softefa_ack.offset", "Offset of the piece") },
  { 60, 4, ProtoField.uint32("softefa_ack.piece", "Length of the piece") },
  { 72, 2, ProtoField.uint16("softefa_ack.requester", "Requesting QP") },
  { 74, 2, ProtoField.uint16("softefa_ack.responder", "Responding QP") },
  { 76, 2, ProtoField.uint16("softefa_ack.operation", "Operation", base.DEC, operations) },
}

---@type [integer, integer, ProtoField][]
local rdm_header = {
  { 0, 1, ProtoField.uint8("efa_rdm.type", "Type", base.DEC, rdm_types) },
  { 1, 1, ProtoField.uint8("efa_rdm.version", "Version") },
  { 2, 2, ProtoField.uint16("efa_rdm.flags", "Flags", base.HEX) },
}

---@param name string
---@param title string
---@param layout [integer, integer, ProtoField][]
---@return Proto, fun(tree: TreeItem, bytes: TvbRange)
local function declare(name, title, layout)
  local protocol, fields = Proto(name, title), {}
  for index, entry in ipairs(layout) do
    fields[index] = entry[3]
  end
  protocol.fields = fields
  return protocol, function(tree, bytes)
    local branch = tree:add(protocol, bytes)
    for _, entry in ipairs(layout) do
      local add = entry[2] == 16 and branch.add or branch.add_le
      add(branch, entry[3], bytes(entry[1], entry[2]))
    end
  end
end

local softefa, add_framing = declare("softefa", "softefa packet", framing)
local _, add_ack = declare("softefa_ack", "softefa ACK", ack_framing)
local _, add_rdm = declare("efa_rdm", "libfabric EFA RDM", rdm_header)

---@param frame Tvb
---@param packet Pinfo
---@param tree TreeItem
---@return integer
function softefa.dissector(frame, packet, tree)
  local version = frame:len() >= FRAMING_BYTES and frame(0, 1):uint()
  if version ~= VERSION and version ~= VERSION_OF_ACKS then
    return 0
  end
  local flags, operation, vendor_err = frame(1, 1):uint(), frame(76, 2):le_uint(), frame(2, 2):le_uint()
  local summary = string.format("%s%s, %d bytes, QP %d to QP %d%s", operations[operation] or "unknown",
    flags % 2 == IS_RESPONSE and " response" or "", frame(60, 4):le_uint(), frame(72, 2):le_uint(),
    frame(74, 2):le_uint(), flags >= IS_LOST and ", never arrives" or "")
  if version == VERSION then
    add_framing(tree, frame(0, FRAMING_BYTES))
  else
    add_ack(tree, frame(0, FRAMING_BYTES))
    summary = (vendor_err == 0 and "ACK" or "NAK with vendor_err " .. vendor_err) .. " for " .. summary
  end
  packet.cols.protocol = "softefa"
  packet.src, packet.dst = frame(24, 16):ipv6(), frame(8, 16):ipv6()
  if frame:len() > FRAMING_BYTES then
    local payload = frame(FRAMING_BYTES)
    -- Nothing marks a payload as libfabric's but its version and a known type.
    local rdm_type = payload:len() >= 4 and payload(1, 1):uint() == RDM_VERSION and rdm_types[payload(0, 1):uint()]
    if operation == SEND and rdm_type then
      add_rdm(tree, payload)
      summary = summary .. ", " .. rdm_type
    else
      Dissector.get("data"):call(payload:tvb(), packet, tree)
    end
  end
  packet.cols.info = summary
  return frame:len()
end

DissectorTable.get("wtap_encap"):add((wtap_encaps or wtap).USER0, softefa)
