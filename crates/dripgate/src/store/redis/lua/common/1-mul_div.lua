-- (a * b + plus) / divisor and its remainder, for a divisor up to 2^51. Numbers are exact to 2^53,
-- so a larger product is divided a few bits at a time. A larger quotient is past the horizon.
local function mul_div(a, b, plus, divisor)
  local wide, quotient = a * b + plus, 0
  if wide >= 2 ^ 53 then
    local bits = divisor < 2 ^ 45 and 7 or 1
    local part, rest, base = b % divisor, 0, 2 ^ bits
    for shift = 56 - bits, 0, -bits do
      wide = rest * base + math.floor(a / 2 ^ shift) % base * part
      rest = wide % divisor
      quotient = quotient * base + (wide - rest) / divisor
    end
    wide, quotient = rest + plus, quotient + (b - part) / divisor * a
  end
  local rest = wide % divisor
  return quotient + (wide - rest) / divisor, rest
end
