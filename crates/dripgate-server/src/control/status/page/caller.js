// Names the caller of a bucket in the way that an exception takes it.

// In brackets a URL's parser is strict, so an IPv4 address is tried as the end of an IPv6 one.
const isAddress = (text) =>
  /^[\da-f:.]*[:.][\da-f:.]*$/.test(text) &&
  URL.canParse(`http://[${text.includes(":") ? "" : "::"}${text}]`);

/** A part of a key as a log has it. A user's name must never be read as a range or a credential. */
function value(part) {
  if (part === "*" || part.startsWith("#")) return part;
  return `name=${part === "%" ? "" : decodeURIComponent(part)}`;
}

/** The address that a bucket is kept for, if it is known by no more than that or is anonymous. */
function addressIn(parts, kinds) {
  // After the mark, a key of several parts has a bit for each that the address stands in for.
  const [mark, bits] = parts.slice(kinds.length);
  const missing = kinds.length > 1 && mark === "anonymous" ? bits : 1;
  const isMarked = mark === "anonymous" || mark === "preflight";
  if (!isMarked && (kinds.join() !== "ip" || parts.length > 1)) return undefined;
  return parts.find((part, position) => (missing >> position) & 1 && isAddress(part));
}

/** `whom` for a call to the API, its `name` for people, and whether it `isOfRule` alone. */
export function callerOf({ key, name }, { key_parts: kinds, ipv6_prefix }, typed) {
  if (key === "(the API key)") {
    const words = typed.trim().split(/\s+/);
    if (kinds.length === 1 && words.length > 1 && /^bearer$/i.test(words[0])) words.shift();
    return { name: key, whom: { typed: words }, isOfRule: words.length > 1 };
  }
  const parts = key.split(" ");
  const [kind = "", address] = [kinds[0], addressIn(parts, kinds)];
  if (address) {
    const range = address.includes(":") ? `${address}/${ipv6_prefix}` : address;
    return { name: range, whom: { caller: range } };
  }
  const values = parts.map(value);
  if (parts.length > 1 || !/^(identity\.|header\.|ip$)/.test(kind)) {
    return { name, whom: { caller: values }, isOfRule: true };
  }
  // A user may have the name of a tenant. A name in quotes may not survive in this form.
  const isField = kind.startsWith("identity.") && !name.startsWith('"');
  return { name, whom: { caller: isField ? `${kind}=${name}` : values } };
}
